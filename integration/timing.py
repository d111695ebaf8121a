"""Time a pod's start, from the kubelet's CreateContainer call to the first healthy answer."""

import datetime
import re
import socket
import time

from integration import cluster
from integration.node import paths

_LEASES = "/var/lib/cni/networks/pods"
_CREATE = re.compile(
    r'time="([^"]+)" level=info msg="CreateContainer within sandbox [^ ]+ for cont'
)


def _addresses():
    return {lease.name for lease in cluster.path(_LEASES).glob("10.*")}


def _is_listening(address):
    """As cheap as can be, because the poller shares its cores with what it times."""
    with socket.socket() as line:
        line.settimeout(5)
        return line.connect_ex((address, cluster.PORT)) == 0


def timed(begin):
    """`begin` makes one pod, on a node where no other is starting. Returns seconds and address."""
    log = paths.LOGS / "containerd.log"
    before, offset = _addresses(), log.stat().st_size
    begin()
    # The API server learns the address only after the container has started.
    (address,) = cluster.wait_for(lambda: _addresses() - before, "an address", pause=0.01)
    # A packet sent before the pod's network is up would be retried only a second later.
    created = cluster.wait_for(lambda: _created(log, offset), "CreateContainer", pause=0.01)
    with cluster.in_network():
        cluster.wait_for(lambda: _is_listening(address), "the server", timeout=300, pause=0.005)
    cluster.get(address, "/health")
    return time.time() - created, address


def _created(log, offset):
    with log.open(errors="replace") as lines:
        lines.seek(offset)
        if not (found := _CREATE.search(lines.read())):
            return None
    whole, _, fraction = found[1].rstrip("Z").partition(".")
    return datetime.datetime.fromisoformat(f"{whole}+00:00").timestamp() + float(f"0.{fraction}")
