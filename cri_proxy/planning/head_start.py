"""How much earlier a restored container's start is reported, so that its probes begin at once."""

import os
import re
import time
from contextlib import suppress

from warmpod.api import probes
from warmpod.api.errors import SnapshotError
from warmpod.api.probes import Protocol, Schedule
from warmpod.cri_proxy.clients.kube import Kube

# The kubelet makes it when it starts, after its prober, and whatever its root directory is.
_KUBELET_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"
# From this version, the kubelet takes a container that started over 10 s before it did for a
# survivor of its restart. If the pod is not Ready, such a container never becomes so.
_WARY_SINCE, _GRACE = (1, 35), 8


def wanted(schedules: tuple[Schedule, ...], cold_start: float) -> tuple[float, str]:
    """The seconds, and why they are 0 if there is a delay. `cold_start` is the snapshot's age."""
    if not (delay := probes.ready_delay(schedules)):
        return 0, ""
    if unsent := next((s.field for s in schedules if s.probe is None), None):
        return 0, f"warmpod cannot send {unsent} itself"
    kinds = {s.probe.protocol for s in schedules if s.probe and s.holds_readiness}
    # An open port does not show that the program has loaded. The delay may be all that does.
    if kinds == {Protocol.TCP} and cold_start < delay:
        return cold_start, "the source pod was younger than that, and a TCP probe proves little"
    return delay, ""


class Kubelet:
    def __init__(self, kube: Kube, socket: str = _KUBELET_SOCKET) -> None:
        self._kube, self._socket = kube, socket
        # The start of the last kubelet that was found not to mind an early StartedAt.
        self._lenient = 0.0

    async def allowed(self, seconds: float) -> float:
        """As much of a head start as this kubelet takes without harm."""
        try:
            started = os.stat(self._socket).st_mtime
        except OSError:
            return seconds if await self._is_lenient() else 0
        most = max(0, time.time() - started + _GRACE)
        if seconds > most and started != self._lenient and await self._is_lenient():
            self._lenient = started
        return seconds if started == self._lenient else min(seconds, most)

    async def _is_lenient(self) -> bool:
        with suppress(SnapshotError, KeyError):
            about = (await self._kube.node())["status"]["nodeInfo"]
            numbers = re.findall(r"\d+", about["kubeletVersion"])
            return (1, 0) < tuple(map(int, numbers[:2])) < _WARY_SINCE
        return False
