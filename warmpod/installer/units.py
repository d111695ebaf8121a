"""warmpod's systemd units: the files beside this module, with this node's values filled in."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

FOLDER = "/etc/systemd/system"
SOCKET, SERVICE = "warmpod.socket", "warmpod.service"

_LAUNCHER = """\
# `warmpod install` wrote this for the code {digest}. warmpod.service runs it.
# The PATH is containerd's, so that both find the same runtime and the same CRIU.
export PATH={search_path}
exec {command}
"""


def links() -> dict[str, str]:
    """The link that enables each unit."""
    targets = {SOCKET: "sockets", SERVICE: "multi-user"}
    return {name: f"{FOLDER}/{target}.target.wants/{name}" for name, target in targets.items()}


def socket(listen: str) -> str:
    return _unit(SOCKET, ListenStream=listen.replace("%", "%%"))


def service(command: str, kubelet: str) -> str:
    return _unit(SERVICE, ExecStart=command, Before=kubelet)


def _unit(name: str, **values: str) -> str:
    text = Path(__file__).with_name(name).read_text()
    return re.sub(
        r"(?m)^(\w+)=(.*)", lambda line: f"{line[1]}={values.get(line[1], line[2])}", text
    )


def launcher(command: Sequence[str], search_path: str, digest: str) -> str:
    """The script that the unit runs. An upgrade changes only this, so systemd need not reload."""
    return _LAUNCHER.format(
        command=shlex.join(command), search_path=shlex.quote(search_path), digest=digest
    )
