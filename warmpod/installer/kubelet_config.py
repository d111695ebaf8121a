"""Read the kubelet's settings, and point it at another socket.

Only the endpoint's own characters change, so comments, quotes and order all stay.
"""

import glob
import json
import os
import re
from typing import Any

import yaml

from warmpod.api.errors import WarmpodError, printable
from warmpod.installer import edits
from warmpod.installer.edits import ReadFile
from warmpod.linux.command_line import CommandLine

_FLAG, _KEY = "--container-runtime-endpoint", "containerRuntimeEndpoint"
_DEFAULT = "unix:///run/containerd/containerd.sock"
_VALUE = r"""["']?)[^\s"',}\\]*"""
_IN_FLAG = re.compile(rf"(?m)^((?![ \t]*[#;]).*{_FLAG}[= ]{_VALUE}")
_IN_KEY = re.compile(rf"""(?m)^([^#\n]*?{_KEY}["']?[ \t]*:[ \t]*{_VALUE}""")


def config_files(command: CommandLine) -> list[str]:
    """The kubelet's config files. A later one overrides an earlier one."""
    folder = command.path("--config-dir")
    more = glob.glob(f"{glob.escape(folder)}/**/*.conf", recursive=True) if folder else []
    return [*filter(None, [command.path("--config")]), *sorted(more)]


def document(path: str, data: bytes | None) -> dict[str, Any]:
    text = edits.text(data).removeprefix("\ufeff")
    try:
        found = json.loads(text) if text.lstrip()[:2] in ('{"', "{\n") else yaml.safe_load(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = printable(" ".join(str(error).split()))
        raise WarmpodError(f"{printable(path)} cannot be read: {cause}", "Correct it.") from None
    return found if isinstance(found, dict) else {}


def configured(command: CommandLine, read: ReadFile = edits.read) -> dict[str, Any]:
    """The settings in the kubelet's files, without its flags."""
    merged: dict[str, Any] = {}
    for path in config_files(command):
        merged |= document(path, read(path))
    return merged


def socket_of(command: CommandLine) -> str:
    endpoint = command.flag(_FLAG) or configured(command).get(_KEY) or _DEFAULT
    return str(endpoint).removeprefix("unix://")


def health_address(command: CommandLine) -> tuple[str, int]:
    given = configured(command)
    host = command.flag("--healthz-bind-address") or given.get("healthzBindAddress", "")
    port = command.flag("--healthz-port") or given.get("healthzPort", 10248)
    return ("127.0.0.1" if host in ("", "0.0.0.0") else host), int(port)


def candidates(command: CommandLine, unit_files: tuple[str, ...]) -> list[str]:
    """Every file that may name the endpoint."""
    return [*unit_files, *config_files(command), *_instance_config(command)]


def _instance_config(command: CommandLine) -> list[str]:
    """`kubeadm upgrade` writes the config afresh, with the endpoint that this file has."""
    main = command.path("--config")
    return [os.path.join(os.path.dirname(main), "instance-config.yaml")] if main else []


def point(
    command: CommandLine, unit_files: tuple[str, ...], socket: str, read: ReadFile
) -> dict[str, bytes]:
    """The new content of each file that must change."""
    endpoint = f"unix://{socket}"
    if not re.fullmatch(r"[\w./-]+", socket):
        raise WarmpodError(
            f"The kubelet cannot be pointed at {printable(socket)}",
            "Set listen to a path of letters, digits, dots, dashes and slashes.",
        )

    def replaced(pattern: re.Pattern[str], paths: list[str]) -> dict[str, bytes]:
        results = {p: pattern.subn(rf"\g<1>{endpoint}", edits.text(read(p))) for p in paths}
        return {path: os.fsencode(text) for path, (text, count) in results.items() if count}

    configs = config_files(command)
    flags, keys = replaced(_IN_FLAG, list(unit_files)), replaced(_IN_KEY, configs)
    if command.flag(_FLAG) is not None:
        if not flags:
            raise WarmpodError(
                f"The kubelet has {_FLAG}, but from none of its unit's files",
                f"Take that flag out of the script that starts it, and set {_KEY} in its config.",
            )
    elif not configs:
        raise WarmpodError("The kubelet has no config file", f"Start it with --config or {_FLAG}.")
    elif not keys:
        keys = {configs[0]: _with_key(edits.text(read(configs[0])), endpoint)}
    keys |= replaced(_IN_KEY, _instance_config(command))
    for path, content in keys.items():
        if document(path, content) != document(path, read(path)) | {_KEY: endpoint}:
            raise WarmpodError(
                f"{printable(path)} is laid out in a way that warmpod cannot edit",
                f"Give it the line `{_KEY}: {_DEFAULT}`, with your own socket, and try again.",
            )
    return flags | keys


def _with_key(text: str, endpoint: str) -> bytes:
    if opening := re.match(r"\ufeff?\s*\{(\s*)", text):
        entry = f'"{_KEY}": "{endpoint}",{opening[1]}'
        return os.fsencode(text[: opening.end()] + entry + text[opening.end() :])
    return os.fsencode(edits.appended(text, f"{_KEY}: {endpoint}\n"))


def point_back(content: bytes, proxy: str, containerd: str) -> bytes:
    def back(line: re.Match[str]) -> str:
        is_ours = line[0].removeprefix(line[1]).removeprefix("unix://") == proxy
        return f"{line[1]}unix://{containerd}" if is_ours else line[0]

    return os.fsencode(_IN_KEY.sub(back, _IN_FLAG.sub(back, edits.text(content))))
