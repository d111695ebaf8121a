"""Time a pod's start, from the kubelet's CreateContainer call to a first answer."""

import datetime
import re
import socket
import time
from functools import partial

from integration import cluster
from integration.node import paths

_LEASES = "/var/lib/cni/networks/pods"
CREATE = "CreateContainer within sandbox [^ ]+ for cont"
SANDBOX = "RunPodSandbox for"


def addresses():
    return {lease.name for lease in cluster.path(_LEASES).glob("10.*")}


def _is_listening(address):
    """As cheap as can be, because the poller shares its cores with what it times."""
    with socket.socket() as line:
        line.settimeout(5)
        return line.connect_ex((address, cluster.PORT)) == 0


def timed(begin, url="/health", since=CREATE, pods=1):
    """`begin` makes the pods, on a node where no other is starting. Returns seconds, address."""
    log = paths.LOGS / "containerd.log"
    before, offset = addresses(), log.stat().st_size
    begin()
    # The API server learns an address only after the container has started.
    cluster.wait_for(lambda: len(addresses() - before) == pods, "an address", pause=0.01)
    # A packet sent before the pod's network is up would be retried only a second later.
    cluster.wait_for(lambda: len(_times(log, offset, CREATE)) == pods, "the creation", pause=0.01)
    for address in addresses() - before:
        with cluster.in_network():
            cluster.wait_for(partial(_is_listening, address), "the server", 300, pause=0.005)
        cluster.get(address, url)
    return time.time() - _times(log, offset, since)[0], address


def _times(log, offset, call):
    with log.open(errors="replace") as lines:
        lines.seek(offset)
        found = re.findall(rf'time="([^".]+)(\.\d+)?Z" level=info msg="{call}', lines.read())
    return [
        datetime.datetime.fromisoformat(f"{whole}+00:00").timestamp() + float(f"0{fraction}")
        for whole, fraction in found
    ]
