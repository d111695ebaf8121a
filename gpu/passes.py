"""Move GPU state into the processes' own memory and back. Each pass covers all of them at once."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpu.client import Driver
from gpu.messages import Call, ProcessState, Request
from warmpod.errors import Refusal
from warmpod.reasons import Reason

Pairs = tuple[tuple[str, str], ...]

_ERRORS = {
    1: "invalid value",
    2: "out of memory",
    3: "not initialised",
    304: "operating system error",
    401: "illegal state",
    600: "not ready",
    801: "not supported",
}
_MAX_LOCK_WAIT = 10


def find(driver: Driver, pids: Sequence[int]) -> tuple[int, ...]:
    """The processes that use CUDA. NVML's list can miss some, so each one is asked."""
    results = driver.ask(Request(Call.FIND, tuple(pids))).results
    return tuple(pid for pid in pids if results[pid].code == 0)


@contextmanager
def parked(driver: Driver, pids: tuple[int, ...]) -> Iterator[None]:
    """Inside, the processes hold nothing on a GPU. They must not be frozen on the way in or out.

    Whatever fails, they end up running and unlocked, or the reason raised is GPU_STUCK.
    """
    try:
        # The driver's own limit ends first, so that a lock cannot land after we have given up.
        wait = min(_MAX_LOCK_WAIT, driver.timeout / 2)
        _pass(driver, Request(Call.LOCK, pids, lock_timeout=wait))
        _pass(driver, Request(Call.CHECKPOINT, pids))
        yield
    finally:
        unwind(driver, pids)


def resume(driver: Driver, arriving: Iterable[int], pairs: Pairs = ()) -> None:
    """Bring checkpointed processes back onto their GPUs, or onto others by `pairs`.

    Each starts as soon as it arrives, unless it is in a job and may need the others to answer.
    None is unlocked until all are restored.
    """
    pids: tuple[int, ...] = ()
    for pid in arriving:
        pids += (pid,)
        if not driver.is_in_job:
            driver.ask(Request(Call.RESTORE, (pid,), pairs=pairs, is_deferred=True))
    if driver.is_in_job:
        _pass(driver, Request(Call.RESTORE, pids[::-1], pairs=pairs))
    else:
        _pass(driver, Request(Call.COLLECT, pids))
    _pass(driver, Request(Call.UNLOCK, pids))


def unwind(driver: Driver, pids: tuple[int, ...]) -> None:
    """Take each process from whatever state it is in to running."""
    deadline = time.monotonic() + 2 * driver.timeout
    failures = 0
    while True:
        try:
            if _step_back(driver, pids):
                return
            problem = "a process never left its checkpoint"
        except Refusal as error:
            problem = error.detail
            # Once more, with a fresh helper: the fault may have been the helper's own.
            failures += 1
        if failures > 1 or time.monotonic() > deadline:
            raise Refusal(Reason.GPU_STUCK, f"GPU state could not be put back: {problem}")
        time.sleep(0.05)


def _step_back(driver: Driver, pids: tuple[int, ...]) -> bool:
    results = driver.ask(Request(Call.STATE, pids)).results if pids else {}
    # A process that has exited has no state, and needs none.
    states = {pid: result.value for pid, result in results.items() if _exists(pid)}
    for pid, state in states.items():
        _require_success(Call.STATE, results[pid].code)
        if state == ProcessState.FAILED:
            raise Refusal(Reason.GPU_FAILED, "the driver reports the process as failed")
    checkpointed = tuple(pid for pid, state in states.items() if state == ProcessState.CHECKPOINTED)
    locked = tuple(pid for pid, state in states.items() if state == ProcessState.LOCKED)
    _pass(driver, Request(Call.RESTORE, checkpointed))
    _pass(driver, Request(Call.UNLOCK, checkpointed + locked))
    # Newer drivers have states for work in progress. Those are waited out.
    return all(state <= ProcessState.CHECKPOINTED for state in states.values())


def _exists(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2][:1] != b"Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _pass(driver: Driver, request: Request) -> None:
    if request.pids:
        for result in driver.ask(request).results.values():
            _require_success(request.call, result.code)


def _require_success(call: Call, code: int) -> None:
    if code:
        meaning = f" ({_ERRORS[code]})" if code in _ERRORS else ""
        raise Refusal(Reason.GPU_FAILED, f"{call.value} gave error {code}{meaning}")
