"""When a container was last in use, and how: its traffic, its CPU time, and commands run in it."""

import asyncio
import ipaddress
import time
from collections import deque
from collections.abc import Callable

from warmpod.lifecycle.plan import Container
from warmpod.linux import cgroups, processes, procfs
from warmpod.shim.net import packets
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.sleep.traffic import Sockets, Traffic

COMMAND = "a command is running in it"
# An idle server's timers and probes take less than this share of a CPU, in bursts of this length.
_IDLE_SHARE, _BURST = 0.05, 0.1
# The tap costs CPU for each packet, and one is enough to show use. So past this many in a period,
# it is closed for a period. The larger number leaves room for a long page of metrics.
_PERIOD, _MOST_IN_USE, _MOST = 0.5, 40, 1500
# In one second.
_MOST_READS = 6


class CpuMeter:
    def __init__(self, seconds: float, now: float) -> None:
        self._seconds, self._at, self._excess = seconds, now, 0.0

    def is_computing(self, seconds: float, now: float) -> bool:
        """`seconds` is all the CPU time that the container has used by `now`."""
        excess = max(0, seconds - self._seconds) - _IDLE_SHARE * (now - self._at)
        self._seconds, self._at = seconds, now
        self._excess = min(_BURST, max(0, self._excess + excess))
        return self._excess >= _BURST


class Activity:
    """`on_use` is called from any thread. `is_probing` tells whether a probe's command runs."""

    def __init__(
        self,
        container: Container,
        init: int,
        pod: PodNetwork,
        node: list[str],
        on_use: Callable[[], None],
        is_probing: Callable[[], bool],
    ) -> None:
        assert container.sleep
        self._init, self._pod, self._on_use = init, pod, on_use
        own, nodes = _packed(container.addresses), _packed(node)
        self._is_probing = is_probing
        self._sockets, self._reads = Sockets(), deque[float](maxlen=_MOST_READS)
        self.traffic = Traffic(
            container.sleep, own, nodes, container.has_company, self._recent_sockets
        )
        # Whether the latest sample found it doing something.
        self.is_at_work = False
        self.last_used, self.cause = time.monotonic(), ""
        self._tap: packets.Tap | None = None
        self._period_began, self._packets = 0.0, 0
        self.restart_cpu_meter()
        pod.run(self.listen())

    def note(self, cause: str, seconds_more: float = 0) -> None:
        self.last_used = max(self.last_used, time.monotonic() + seconds_more)
        self.cause = cause
        self._on_use()

    def restart_cpu_meter(self) -> None:
        """Call it after work that warmpod has made the container do."""
        self._cpu = CpuMeter(processes.cpu_seconds(processes.tree(self._init)), time.monotonic())

    def sample(self, ours: int = 0) -> str:
        """What the container is doing now, if anything. `ours` is a pid in its cgroup."""
        was_probing, members = self._is_probing(), cgroups.members(self._init)
        tree = processes.tree(self._init)
        # `kubectl exec` and probes start processes that are no descendants of the first.
        visitors = filter(procfs.is_alive, members - {*tree, ours})
        # The CPU comes first. The other look reads the sockets, which would slow a busy server.
        if self._cpu.is_computing(processes.cpu_seconds(tree), time.monotonic()):
            cause = f"it uses more than {_IDLE_SHARE:.0%} of a CPU"
        else:
            cause = self._pod.run(self._unanswered())
        if any(visitors) and not was_probing and not self._is_probing():
            cause = COMMAND
        self.is_at_work = bool(cause)
        if cause:
            self.note(cause)
        return cause

    def sockets(self) -> Sockets:
        return Sockets(
            self._pod.tcp_listeners(),
            self._pod.ends_of(processes.socket_inodes(processes.tree(self._init))),
        )

    def _recent_sockets(self) -> Sockets:
        """Reading them takes milliseconds, and a sidecar may open many connections."""
        if len(self._reads) < _MOST_READS or time.monotonic() - self._reads[0] > 1:
            self._reads.append(time.monotonic())
            self._sockets = self.sockets()
        return self._sockets

    async def listen(self) -> None:
        """Open the tap now, if it is closed."""
        self._open_tap()

    def _open_tap(self) -> None:
        if self._tap is None:
            self._tap = packets.Tap(packets.DATA)
            asyncio.get_running_loop().add_reader(self._tap, self._read)

    async def _unanswered(self) -> str:
        self._read()
        return self.traffic.unanswered()

    def _read(self) -> None:
        if self._tap is None:
            return
        now = time.monotonic()
        if now - self._period_began > _PERIOD:
            self._period_began, self._packets = now, 0
        for packet in self._tap.waiting(_MOST + 1):
            self._packets += 1
            if cause := self.traffic.use(packet, now, self._is_probing()):
                self.note(cause)
            is_in_use = self.last_used >= self._period_began
            if self._packets > (_MOST_IN_USE if is_in_use else _MOST):
                self._pause(self._tap, self.cause if is_in_use else "heavy traffic in its pod")
                return

    def _pause(self, tap: packets.Tap, cause: str) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(tap)
        self._tap = None
        tap.close()
        self.traffic.forget()
        self.note(cause, _PERIOD)
        loop.call_later(_PERIOD, self._open_tap)


def _packed(addresses: tuple[str, ...] | list[str]) -> set[bytes]:
    return {ipaddress.ip_address(address).packed for address in addresses}
