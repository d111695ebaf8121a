"""Wait for a container to be ready."""

import os
import time
from collections.abc import Callable

from warmpod.errors import Refusal
from warmpod.plan import Container
from warmpod.probes import Probe, Protocol
from warmpod.reasons import Reason
from warmpod.shim import control
from warmpod.shim.line import Line
from warmpod.shim.network.prober import Failure, Prober
from warmpod.syscalls import closing
from warmpod.units import format_duration


def wait(
    container: Container,
    probe: Probe,
    init: int,
    prober: Prober,
    line: Line,
    limit: float,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    deadline = time.monotonic() + limit
    with closing(os.pidfd_open(init)) as handle:
        while failure := _check(container, probe, init, prober):
            if line.wait(handle, 0.02 if failure.unheard else 0.25):
                raise exited()
            if time.monotonic() > deadline:
                detail = f"{probe} did not pass in {format_duration(limit)}: {failure.why}"
                raise Refusal(Reason.NEVER_READY, detail)
            meanwhile()


def exited() -> Refusal:
    return Refusal(Reason.NEVER_READY, "the container exited before it was ready")


def _check(container: Container, probe: Probe, init: int, prober: Prober) -> Failure | None:
    if probe.protocol is not Protocol.CONTROL_DIR:
        return prober.check(probe)
    if control.is_ready(init, container.control_dir):
        return None
    return Failure(f"{control.READY} was not written", unheard=True)
