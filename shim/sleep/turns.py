"""Make room on shared GPUs, first come first served, by putting other containers to sleep.

Each who waits holds a lock on a file, whose name is its place in line. No proxy takes part.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_duration, format_size
from warmpod.gpu import room
from warmpod.gpu.client import Driver
from warmpod.lifecycle import messages, sleep_calls, steps
from warmpod.lifecycle.plan import Plan, RestorePlan
from warmpod.lifecycle.sleep_calls import Call
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.linux import atomicfile, syscalls
from warmpod.shim.supervision import Supervision
from warmpod.snapshot import ondisk
from warmpod.snapshot.host import Gpu

_POLL, _STATUS_WAIT = 0.02, 2


def main(folder: StateDir, supervision: Supervision) -> None:
    """For a container that is about to start. The turn lasts until the supervisor ends it."""
    plan, seconds = folder.read_plan(), supervision.receive(float)
    steps.begin(Step.TAKE_TURN, seconds)
    # If there is no room, the start itself will say so.
    with suppress(SnapshotError), taken(plan, _needs(plan), lambda: seconds):
        supervision.say(messages.Listening())
        supervision.receive(messages.Proceed)
    supervision.say(messages.Done())


def _needs(plan: Plan) -> Mapping[Gpu, int | None]:
    manifest = (
        ondisk.load(plan.snapshot, "", "").manifest if isinstance(plan, RestorePlan) else None
    )
    if manifest is None or not manifest.gpu.memory_by_gpu:
        return dict.fromkeys(plan.container.gpus)
    return room.needs(manifest.gpu, plan.container.gpus)


@contextmanager
def taken(
    plan: Plan, needs: Mapping[Gpu, int | None], patience: Callable[[], float]
) -> Iterator[None]:
    """Inside, the GPUs have room, and nobody else takes it. Raises GPU_FULL.

    If a need is not known, every idle container on that GPU is put to sleep.
    """
    if not needs:
        yield
        return
    began = time.monotonic()

    def require_time(what: str) -> None:
        if time.monotonic() - began > patience():
            detail = f"after {format_duration(patience())}, {what}"
            raise SnapshotError(Reason.GPU_FULL, detail)
        time.sleep(_POLL)

    with _in_line(plan) as is_first:
        while not is_first():
            require_time("other containers were still waiting for the GPU")
        unknown = {gpu for gpu, size in needs.items() if size is None}
        for folder in _awake_on(unknown, plan) if unknown else ():
            sleep_calls.ask(folder, Call.YIELD, patience())
        first_since = time.monotonic()
        while short := _short(plan, needs, require_time):
            is_urgent = time.monotonic() - first_since > plan.settings.sleep.turn
            others = _awake_on(set(short), plan)
            calls = [
                (f, call) for call in (Call.YIELD, Call.DRAIN)[: 1 + is_urgent] for f in others
            ]
            if not any(_frees(folder, call, patience()) for folder, call in calls):
                gpu, lacking = next(iter(short.items()))
                require_time(f"{gpu.uuid} still lacked {format_size(lacking)}")
        yield


def _frees(folder: StateDir, call: Call, seconds: float) -> bool:
    status = sleep_calls.ask(folder, call, seconds)
    return bool(status and not status.problem)


def _short(
    plan: Plan, needs: Mapping[Gpu, int | None], require_time: Callable[[str], None]
) -> dict[Gpu, float]:
    with Driver(plan.settings) as driver:
        free = room.free(plan, driver, needs, require_time)
    lacking = {gpu: (size or 0) - free[gpu] for gpu, size in needs.items()}
    return {gpu: size for gpu, size in lacking.items() if size > 0}


def _awake_on(gpus: set[Gpu], plan: Plan) -> list[StateDir]:
    """The other containers that may sleep. The least recently used comes first."""
    found = []
    for folder in StateDir.all(plan.settings):
        with suppress(OSError, ValueError):
            is_other = folder.container_id != plan.container.id and sleep_calls.has_worker(folder)
            if is_other and gpus & set(folder.read_plan().container.gpus):
                status = sleep_calls.ask(folder, Call.STATUS, _STATUS_WAIT)
                found += [(status.last_used, folder)] if status and status.is_awake else []
    return [folder for _, folder in sorted(found, key=lambda pair: pair[0])]


@contextmanager
def _in_line(plan: Plan) -> Iterator[Callable[[], bool]]:
    """Yields what tells whether nobody ahead wants one of the container's GPUs."""
    folder = os.path.join(plan.settings.run_dir, "gpu-turns")
    uuids = {gpu.uuid for gpu in plan.container.gpus}
    os.makedirs(folder, mode=0o700, exist_ok=True)

    def is_in_the_way(name: str) -> bool:
        with suppress(FileNotFoundError), open(path := os.path.join(folder, name)) as other:
            try:
                fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return bool(uuids & set(other.read().split()))
            atomicfile.remove(path)
        return False

    def is_first() -> bool:
        return not any(is_in_the_way(name) for name in os.listdir(folder) if name < own)

    with locked(f"{folder}.lock"):
        own = f"{time.monotonic_ns():020}"
        fd = os.open(path := os.path.join(folder, own), os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, " ".join(uuids).encode())
    with syscalls.closing(fd):
        try:
            yield is_first
        finally:
            atomicfile.remove(path)
