"""warmpod's systemd units."""

import shlex
from collections.abc import Sequence

FOLDER = "/etc/systemd/system"
SOCKET, SERVICE = "warmpod.socket", "warmpod.service"

_SOCKET = """\
[Unit]
Description=The socket of warmpod, on which calls wait while it restarts

[Socket]
ListenStream={listen}
# Whoever can reach it can run anything as root.
SocketMode=0600
DirectoryMode=0700
# systemd must never give up on the kubelet's runtime.
TriggerLimitIntervalSec=0

[Install]
WantedBy=sockets.target
"""

_SERVICE = """\
[Unit]
Description=warmpod, a CRI proxy that restores containers from snapshots
Requires=warmpod.socket
After=warmpod.socket
# So it also stops after the kubelet, which may have pods to shut down.
Before={kubelet}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={command}
SyslogIdentifier=warmpod
Restart=always
RestartSec=100ms
WatchdogSec=60
# A capture must outlive the proxy for long enough to thaw its container.
KillMode=process
OOMScoreAdjust=-999
LimitNOFILE=1048576

[Install]
WantedBy=multi-user.target
"""


_LAUNCHER = """\
# `warmpod install` wrote this for the code {digest}. warmpod.service runs it.
# The PATH is containerd's, so that both find the same runtime and the same CRIU.
export PATH={search_path}
exec {command}
"""


def links() -> dict[str, str]:
    """What enables each unit."""
    targets = {SOCKET: "sockets", SERVICE: "multi-user"}
    return {name: f"{FOLDER}/{target}.target.wants/{name}" for name, target in targets.items()}


def socket(listen: str) -> str:
    return _SOCKET.format(listen=listen.replace("%", "%%"))


def service(command: str, kubelet: str) -> str:
    return _SERVICE.format(command=command, kubelet=kubelet)


def launcher(command: Sequence[str], search_path: str, digest: str) -> str:
    """What an upgrade changes is here and not in the unit, so that systemd need not reload."""
    return _LAUNCHER.format(
        command=shlex.join(command), search_path=shlex.quote(search_path), digest=digest
    )
