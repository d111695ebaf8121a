"""The one adapter for systemctl."""

import os
import subprocess
from typing import NamedTuple

from warmpod.api.errors import WarmpodError, printable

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
