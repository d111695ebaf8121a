"""The one adapter for systemctl."""

import os
import re
import shlex
import subprocess
from typing import NamedTuple

from warmpod.api.errors import WarmpodError, printable
from warmpod.installer import edits
from warmpod.linux.command_line import CommandLine

_TIMEOUT = 300
_PROPERTIES = "ActiveState,MainPID,KillMode,FragmentPath,DropInPaths,EnvironmentFiles"


class Unit(NamedTuple):
    name: str
    is_active: bool
    pid: int
    kill_mode: str
    # The files that may hold a flag of the unit's command.
    files: tuple[str, ...]


def is_init() -> bool:
    return os.path.isdir("/run/systemd/system")


def control(*arguments: str) -> str:
    command = ["systemctl", "--no-ask-password", *arguments]
    name = " ".join(["systemctl", *arguments])
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise WarmpodError(f"`{name}` did not finish within {_TIMEOUT} s") from None
    if done.returncode:
        raise WarmpodError(f"`{name}` failed: {printable(' '.join(done.stderr.split()))}")
    return done.stdout


def unit(name: str) -> Unit:
    lines = control("show", f"--property={_PROPERTIES}", name).splitlines()
    pairs = [line.partition("=")[::2] for line in lines]
    values = dict(pairs)
    files = [values.get("FragmentPath", ""), *values.get("DropInPaths", "").split()]
    files += [value.rpartition(" (")[0] for key, value in pairs if key == "EnvironmentFiles"]
    return Unit(
        name,
        values.get("ActiveState") == "active",
        int(values.get("MainPID") or 0),
        values.get("KillMode", ""),
        tuple(filter(None, files)),
    )


def is_wanted(name: str) -> bool:
    """Whether the unit runs, or is enabled."""
    states = control("show", "--property=ActiveState,UnitFileState", "--value", name).split()
    return bool({"active", "activating", "enabled"} & set(states))


def command(name: str) -> CommandLine:
    """The command line that the unit's files give it now."""
    lines = control("show", "--property=ExecStart,Environment,EnvironmentFiles", name).splitlines()
    pairs = [line.partition("=")[::2] for line in lines]
    settings = shlex.split(dict(pairs).get("Environment", ""))
    for path in (value.rpartition(" (")[0] for key, value in pairs if key == "EnvironmentFiles"):
        for line in edits.text(edits.read(path)).replace("\\\n", " ").splitlines():
            key, _, value = line.strip().partition("=")
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
            settings.append(f"{key}={value[1:-1] if is_quoted else value}")
    variables = dict(setting.partition("=")[::2] for setting in settings)
    written = re.search(r"argv\[\]=(.*?) ; ignore_errors", dict(pairs).get("ExecStart", ""))
    text = re.sub(
        r"\$\{?(\w+)\}?", lambda m: variables.get(m[1], ""), written[1] if written else ""
    )
    words = tuple(re.sub(r"[\"']", "", word) for word in text.split())
    return CommandLine(words, "/", variables.get("PATH", ""))


def restart(name: str) -> None:
    # After a few failures in a row, systemd would refuse to try again.
    if not _is_inactive(name):
        control("reset-failed", name)
    control("restart", name)


def stop(name: str) -> None:
    """Stop the unit. A unit that does not exist is no error."""
    if not _is_inactive(name):
        control("stop", name)


def _is_inactive(name: str) -> bool:
    return control("show", "--property=ActiveState", "--value", name).strip() == "inactive"
