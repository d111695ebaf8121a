"""warmpod's systemd units: the files beside this module, with this node's values filled in."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

FOLDER = "/etc/systemd/system"
SOCKET, SERVICE = "warmpod.socket", "warmpod.service"
FILES, WATCH = "warmpod-files.service", "warmpod-reconcile.path"
_RECONCILE = "warmpod-reconcile.service"
_READERS = ("containerd", "kubelet", "k3s", "k3s-agent", "rke2-server", "rke2-agent")

_LAUNCHER = """\
# `warmpod install` wrote this for one of its units. {digest}
# The PATH is containerd's, so that both find the same runtime and the same CRIU.
export PATH={search_path}
exec {command} "$@"
"""


def links() -> list[tuple[str, str]]:
    """Each unit, and a link that enables it."""
    wanted = [
        (SOCKET, "sockets.target"),
        (SERVICE, "multi-user.target"),
        (WATCH, "multi-user.target"),
    ]
    wanted += [(FILES, f"{name}.service") for name in _READERS]
    return [(name, f"{FOLDER}/{by}.wants/{name}") for name, by in wanted]


def reconcilers(command: str, watched: Sequence[str]) -> dict[str, str]:
    paths = "\nPathChanged=".join(path.replace("%", "%%") for path in watched)
    return {
        FILES: _unit(FILES, ExecStart=f"{command} --files-only"),
        _RECONCILE: _unit(_RECONCILE, ExecStart=command),
        WATCH: _unit(WATCH, PathChanged=paths),
    }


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
