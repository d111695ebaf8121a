"""The folder of a node's credentials for its shared store. It has the layout of a Secret."""

import configparser
import os
import re

from warmpod.linux import atomicfile

FOLDER = "/etc/warmpod/store"
_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|DOCKER|SSL|REQUESTS|HTTPS?|NO)_[A-Z0-9_]+")
_PROFILE_KEYS = (
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
    "endpoint_url",
    "region",
)
# Without these, the profile's requests would be signed by someone else.
_UNSUPPORTED_KEYS = ("role_arn", "credential_process", "sso_session", "sso_start_url")


def aws_profile() -> dict[str, str]:
    """The plain values in ~/.aws that no variable overrides. Raises configparser.Error."""
    files = configparser.ConfigParser(interpolation=None)
    files.read(os.path.expanduser(f"~/.aws/{name}") for name in ("config", "credentials"))
    name = os.environ.get("AWS_PROFILE", "default")
    profile: dict[str, str] = {}
    for section in (f"profile {name}", name):
        if files.has_section(section):
            profile.update(files[section])
    if {"AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"} & os.environ.keys():
        profile = {key: profile[key] for key in ("endpoint_url", "region") if key in profile}
    if "AWS_DEFAULT_REGION" in os.environ:
        profile.pop("region", None)
    for key in _UNSUPPORTED_KEYS:
        if key in profile:
            raise configparser.Error(
                f"the AWS profile {name} has {key}, which warmpod does not support. Use an"
                " instance role, web identity or an access key"
            )
    found = {key.removeprefix("aws_"): profile[key] for key in _PROFILE_KEYS if key in profile}
    return {key: value for key, value in found.items() if f"AWS_{key.upper()}" not in os.environ}


def load() -> None:
    """A file that is named like one of the stores' variables sets it, unless it is set."""
    for name in os.listdir(FOLDER) if os.access(FOLDER, os.R_OK) else ():
        if _VARIABLE.fullmatch(name):
            os.environ.setdefault(name, atomicfile.read_text(os.path.join(FOLDER, name)).strip())
        elif name == "config.json":
            os.environ.setdefault("DOCKER_CONFIG", FOLDER)
