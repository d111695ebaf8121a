"""Move GPU state off the GPUs and back. Each pass covers all of them at once."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import DriverCall, DriverRequest, DriverResult, ProcessState, Storage
from warmpod.lifecycle import steps
from warmpod.lifecycle.steps import Step
from warmpod.linux import procfs

Pairs = tuple[tuple[str, str], ...]

_ERRORS = {
    1: "invalid value",
    2: "out of memory",
    3: "not initialised",
    304: "operating system error",
    401: "illegal state",
    600: "its GPU work did not finish in time",
    801: "not supported",
}
_LEAVES = {
    DriverCall.LOCK: ProcessState.LOCKED,
    DriverCall.CHECKPOINT: ProcessState.CHECKPOINTED,
    DriverCall.RESTORE: ProcessState.LOCKED,
    DriverCall.COLLECT: ProcessState.LOCKED,
    DriverCall.UNLOCK: ProcessState.RUNNING,
}
_MAX_LOCK_WAIT = 10
# Before driver 590, the answer to an abandoned call goes to the next caller, and every later answer
# is one call late. So a state is asked for several times, and each pass is judged by it.
_STATE_QUESTIONS = 3


class _Exited(SnapshotError):
    """A process has exited during a pass, which has worked for all the others."""


def find(driver: Driver, pids: Sequence[int]) -> tuple[int, ...]:
    """The processes that have the driver's restore thread. It is started by cuInit."""
    results = driver.ask(DriverRequest(DriverCall.FIND, tuple(pids))).results
    return tuple(pid for pid in pids if results[pid].code == 0)


def try_lock(driver: Driver, pids: tuple[int, ...]) -> None:
    """Raises unless the driver takes these processes. They must have no work on a GPU."""
    try:
        _lock(driver, pids)
    finally:
        unwind(driver, pids)


def park(driver: Driver, pids: tuple[int, ...], storage: Storage | None = None) -> None:
    """Afterwards the processes hold nothing on a GPU. They must not be frozen meanwhile.

    If it fails, they are running and unlocked, or the reason raised is GPU_STUCK.
    """
    if pids:
        # First, because without it they could not be brought back.
        driver.ask(DriverRequest(DriverCall.INIT, storage=storage))
    try:
        _lock(driver, pids)
    except BaseException:
        unwind(driver, pids)
        raise
    try:
        steps.begin(Step.GPU_CHECKPOINT)
        _pass(driver, DriverRequest(DriverCall.CHECKPOINT, pids, storage=storage))
    except SnapshotError as failure:
        if isinstance(failure, _Exited) and not storage:
            unwind(driver, pids)
            raise
        # NVIDIA does not promise that a process is sound after a failed checkpoint.
        raise SnapshotError(
            Reason.GPU_STUCK, f"{failure.detail}, so its GPU state may be lost"
        ) from None


@contextmanager
def parked(driver: Driver, pids: tuple[int, ...], storage: Storage | None = None) -> Iterator[None]:
    """Whatever fails, the processes end up running, or the reason raised is GPU_STUCK."""
    park(driver, pids, storage)
    try:
        yield
    finally:
        steps.begin(Step.GPU_RESUME)
        try:
            # A plain restore would not bring these bytes back.
            _pass(
                driver, DriverRequest(DriverCall.RESTORE, pids if storage else (), storage=storage)
            )
        except SnapshotError as failure:
            detail = f"GPU state could not be put back: {failure.detail}"
            raise SnapshotError(Reason.GPU_STUCK, detail) from None
        unwind(driver, pids)


def resume(
    driver: Driver, arriving: Iterable[int], pairs: Pairs = (), storage: Storage | None = None
) -> None:
    """Bring checkpointed processes back onto their GPUs, or onto others by `pairs`.

    Each starts as soon as it arrives, or with `storage` once all have. In a job, they must arrive
    in the order of their checkpoint. None is unlocked until all are restored.
    """
    pids: tuple[int, ...] = ()
    for pid in arriving:
        pids += (pid,)
        if not storage:
            driver.ask(DriverRequest(DriverCall.RESTORE, (pid,), pairs=pairs, is_deferred=True))
    if storage:
        _pass(driver, DriverRequest(DriverCall.RESTORE, pids, pairs=pairs, storage=storage))
    else:
        _pass(driver, DriverRequest(DriverCall.COLLECT, pids))
    _pass(driver, DriverRequest(DriverCall.UNLOCK, pids))


def unwind(driver: Driver, pids: tuple[int, ...]) -> None:
    """Take each process from whatever state it is in to running."""
    deadline = time.monotonic() + 2 * driver.timeout
    problems: list[str] = []
    while True:
        try:
            if _step_back(driver, pids):
                return
        except SnapshotError as error:
            # Once more, with a fresh helper: the fault may have been the helper's own.
            problems.append(error.detail)
        if len(problems) > 1 or time.monotonic() > deadline:
            problem = next(iter(problems), "a process never left its checkpoint")
            raise SnapshotError(Reason.GPU_STUCK, f"GPU state could not be put back: {problem}")
        time.sleep(0.05)


def _lock(driver: Driver, pids: tuple[int, ...]) -> None:
    # The driver's own limit ends first, so that a lock cannot land after we have given up.
    _pass(
        driver,
        DriverRequest(DriverCall.LOCK, pids, lock_timeout=min(_MAX_LOCK_WAIT, driver.timeout / 2)),
    )


def _step_back(driver: Driver, pids: tuple[int, ...]) -> bool:
    states = _states(driver, pids)
    for pid, state in states.items():
        if state == ProcessState.FAILED:
            raise SnapshotError(
                Reason.GPU_FAILED, f"the driver reports {procfs.named(pid)} as failed"
            )
    checkpointed = tuple(pid for pid, state in states.items() if state == ProcessState.CHECKPOINTED)
    locked = tuple(pid for pid, state in states.items() if state == ProcessState.LOCKED)
    _pass(driver, DriverRequest(DriverCall.RESTORE, checkpointed))
    _pass(driver, DriverRequest(DriverCall.UNLOCK, checkpointed + locked))
    # Newer drivers have states for work in progress. Those are waited out.
    return all(state <= ProcessState.CHECKPOINTED for state in states.values())


def _states(driver: Driver, pids: tuple[int, ...]) -> dict[int, int]:
    """A process that has exited has no state, and needs none."""
    results: dict[int, DriverResult] = {}
    for _ in range(_STATE_QUESTIONS if pids else 0):
        results = driver.ask(DriverRequest(DriverCall.STATE, pids)).results
    return {pid: result.value for pid, result in _of_the_living(DriverCall.STATE, results).items()}


def _pass(driver: Driver, request: DriverRequest) -> None:
    if not request.pids:
        return
    _of_the_living(request.call, driver.ask(request).results)
    states, wanted = _states(driver, request.pids), _LEAVES[request.call]
    for pid, state in states.items():
        if state != wanted:
            detail = f"{request.call.value} did not leave {procfs.named(pid)} {wanted.name.lower()}"
            raise SnapshotError(Reason.GPU_FAILED, detail)
    # An unlocked process may have gone on to its own exit.
    if len(states) < len(request.pids) and request.call is not DriverCall.UNLOCK:
        raise _Exited(Reason.GPU_FAILED, f"a CUDA process exited during {request.call.value}")


def _of_the_living(call: DriverCall, results: dict[int, DriverResult]) -> dict[int, DriverResult]:
    """Raises if the call has failed for a process that is still alive."""
    living = {pid: result for pid, result in results.items() if procfs.is_alive(pid)}
    for pid, result in living.items():
        if code := result.code:
            meaning = f" ({_ERRORS[code]})" if code in _ERRORS else ""
            detail = f"{call.value} gave error {code}{meaning} for {procfs.named(pid)}"
            raise SnapshotError(Reason.GPU_FAILED, detail)
    return living
