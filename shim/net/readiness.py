"""Wait for a container to be ready."""

import os
import time
from collections.abc import Callable

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.api.units import format_duration
from warmpod.lifecycle.plan import Container
from warmpod.linux.syscalls import closing
from warmpod.shim import control
from warmpod.shim.net.prober import Failure, Prober
from warmpod.shim.supervision import Supervision


def wait(
    container: Container,
    probe: Probe,
    init: int,
    prober: Prober,
    supervision: Supervision,
    limit: float,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    deadline = time.monotonic() + limit
    with closing(os.pidfd_open(init)) as handle:
        while failure := _check(container, probe, init, prober):
            if supervision.wait(handle, 0.02 if failure.unheard else 0.25):
                raise exited()
            if time.monotonic() > deadline:
                detail = f"{probe} did not pass in {format_duration(limit)}: {failure.why}"
                raise SnapshotError(Reason.NEVER_READY, detail)
            meanwhile()


def exited() -> SnapshotError:
    return SnapshotError(Reason.NEVER_READY, "the container exited before it was ready")


def _check(container: Container, probe: Probe, init: int, prober: Prober) -> Failure | None:
    if probe.protocol is not Protocol.CONTROL_DIR:
        return prober.check(probe)
    if control.is_ready(init, container.control_dir):
        return None
    return Failure(f"{control.READY} was not written", unheard=True)
