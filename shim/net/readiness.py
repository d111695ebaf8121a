"""Wait for a container to be ready."""

import math
import os
import time
from collections.abc import Callable

from warmpod.api import probes
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.api.units import format_duration
from warmpod.lifecycle.plan import Container
from warmpod.linux import processes
from warmpod.linux.syscalls import closing
from warmpod.shim.net.prober import Failure, Prober
from warmpod.shim.supervision import Supervision
from warmpod.shim.workload import control

# A container that is busy when its probes pass may still be loading behind an initial delay.
_IDLE_SECONDS = 1
# How long a port may listen before warmpod stops looking for the thread that serves it.
_UNSERVED = 60
# How long a container may be idle and not listen, while the gate keeps its pod from being Ready.
_SILENT = 60


def wait(
    probe: Probe,
    check: Callable[[], Failure | None],
    init: int,
    supervision: Supervision,
    limit: float,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    deadline = time.monotonic() + limit
    with closing(os.pidfd_open(init)) as handle:
        while failure := check():
            if supervision.wait(handle, 0.02 if failure.unheard else 0.25):
                raise exited()
            if time.monotonic() > deadline:
                detail = f"{probe} did not pass in {format_duration(limit)}: {failure.why}"
                raise SnapshotError(Reason.NEVER_READY, detail)
            meanwhile()


def exited() -> SnapshotError:
    return SnapshotError(Reason.NEVER_READY, "the container exited before it was ready")


class StartUp:
    """Tells when a source container is as far as it would be when it got its first request."""

    def __init__(self, container: Container, init: int, prober: Prober) -> None:
        assert container.ready
        self._container, self._init, self._prober = container, init, prober
        self._began = time.monotonic()
        own = [s.probe for s in reversed(container.schedules) if s.holds_readiness and s.probe]
        is_own = container.ready in own
        self._probes = own if is_own else [container.ready]
        self._delay = probes.ready_delay(container.schedules) if is_own else 0
        # An open port does not show that the program has loaded. The delay may be all that does.
        self._is_weak = all(probe.protocol is Protocol.TCP for probe in self._probes)
        self._listens_since = math.inf
        self._idle = processes.IdleTimer(init, _IDLE_SECONDS)
        # How long the start-up took, once `check` has passed.
        self.seconds = 0.0

    def check(self) -> Failure | None:
        while self._probes:
            if failure := self._send(self._probes[0]):
                return failure
            del self._probes[0]
        if self._container.ready_ports and (failure := self._unserved()):
            return failure
        self.seconds = time.monotonic() - self._began
        if self.seconds < self._delay:
            if self._is_weak or (idle := self._idle.seconds()) < _IDLE_SECONDS:
                return Failure("its initial delay is not over")
            self.seconds -= idle
        return None

    def _send(self, probe: Probe) -> Failure | None:
        if probe.protocol is Protocol.CONTROL_DIR:
            is_ready = control.is_ready(self._init, self._container.control_dir)
            return None if is_ready else Failure(f"{control.READY} was not written", unheard=True)
        return None if probe.protocol is Protocol.PORT else self._prober.check(probe)

    def _unserved(self) -> Failure | None:
        container, now = self._container, time.monotonic()
        if self._prober.pod.tcp_listeners().isdisjoint(container.ready_ports):
            why = f"nothing listens on port {container.ready_ports[0]}"
            is_gated = container.ready and container.ready.port
            if is_gated and self._idle.seconds() > _SILENT:
                raise SnapshotError(Reason.NEVER_READY, f"{why}, and the container is idle")
            return Failure(why, unheard=True)
        self._listens_since = min(self._listens_since, now)
        if now - self._listens_since > _UNSERVED or processes.waits_for_input(
            processes.tree(self._init)
        ):
            return None
        return Failure("its port listens, but nothing accepts connections")
