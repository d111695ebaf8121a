"""Time a pod's start, from the kubelet's CreateContainer call to the first healthy answer."""

import datetime
import re
import time

from integration import cluster
from integration.node import paths

_LEASES = "/var/lib/cni/networks/pods"
_CREATE = re.compile(
    r'time="([^"]+)" level=info msg="CreateContainer within sandbox [^ ]+ for cont'
)


def _addresses():
    return {lease.name for lease in cluster.path(_LEASES).glob("10.*")}


def is_healthy(address):
    try:
        cluster.get(address, "/health", timeout=5)
    except OSError:
        return False
    return True


def timed(begin):
    """`begin` makes one pod, on a node where no other is starting. Returns seconds and address."""
    log = paths.LOGS / "containerd.log"
    before, offset = _addresses(), log.stat().st_size
    begin()
    # The API server learns the address only after the container has started.
    (address,) = cluster.wait_for(lambda: _addresses() - before, "an address", pause=0.01)
    # A packet sent before the pod's network is up would be retried only a second later.
    created = cluster.wait_for(lambda: _created(log, offset), "CreateContainer", pause=0.01)
    cluster.wait_for(lambda: is_healthy(address), "a healthy answer", timeout=300, pause=0.005)
    return time.time() - created, address


def _created(log, offset):
    with log.open(errors="replace") as lines:
        lines.seek(offset)
        if not (found := _CREATE.search(lines.read())):
            return None
    whole, _, fraction = found[1].rstrip("Z").partition(".")
    return datetime.datetime.fromisoformat(f"{whole}+00:00").timestamp() + float(f"0.{fraction}")
