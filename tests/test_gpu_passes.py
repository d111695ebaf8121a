"""The passes against a model of the driver, whose answers may be late as they are before 590."""

import os
from collections import deque

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.gpu import passes
from warmpod.gpu.messages import DriverCall, DriverReply, DriverResult, ProcessState, Storage

PIDS = (os.getpid(), os.getppid())
RUNNING, LOCKED, CHECKPOINTED, _ = ProcessState
MOVES = {
    DriverCall.LOCK: (RUNNING, LOCKED),
    DriverCall.CHECKPOINT: (LOCKED, CHECKPOINTED),
    DriverCall.RESTORE: (CHECKPOINTED, LOCKED),
    DriverCall.UNLOCK: (LOCKED, RUNNING),
}


class Driver:
    timeout = 1

    def __init__(self, state=RUNNING, fails=None, stale=()):
        self.states, self.asked = dict.fromkeys(PIDS, state), []
        self._fails = fails
        self._answers = {pid: deque(stale) for pid in PIDS}

    def ask(self, request):
        self.asked.append(request)
        if request.call is DriverCall.INIT and self._fails is DriverCall.INIT:
            raise SnapshotError(Reason.GPU_FAILED, "cuInit failed")
        return DriverReply({pid: self._answer(request.call, pid) for pid in request.pids})

    def _answer(self, call, pid):
        result = DriverResult(0, self.states[pid] if call is DriverCall.STATE else 0)
        if call is self._fails and pid == PIDS[1]:
            result = DriverResult(801)
        elif call in MOVES and self.states[pid] != MOVES[call][0]:
            result = DriverResult(401)
        elif call in MOVES:
            self.states[pid] = MOVES[call][1]
        self._answers[pid].append(result)
        return self._answers[pid].popleft()


def park(driver):
    with passes.parked(driver, PIDS):
        assert set(driver.states.values()) == {CHECKPOINTED}


@pytest.mark.parametrize("state", [RUNNING, LOCKED, CHECKPOINTED])
@pytest.mark.parametrize(
    "stale", [[], [DriverResult(0)], [DriverResult(801)], [DriverResult(0), DriverResult(600)]]
)
def test_processes_run_again_whatever_answers_were_left_behind(state, stale):
    driver = Driver(state, stale=stale)

    passes.unwind(driver, PIDS)

    assert set(driver.states.values()) == {RUNNING}


@pytest.mark.parametrize("stale", [[], [DriverResult(0)]])
@pytest.mark.parametrize("fails", [DriverCall.INIT, DriverCall.LOCK])
def test_failure_before_the_checkpoint_leaves_all_running(fails, stale):
    driver = Driver(fails=fails, stale=stale)

    with pytest.raises(SnapshotError) as raised:
        park(driver)

    assert (raised.value.reason, set(driver.states.values())) == (Reason.GPU_FAILED, {RUNNING})


@pytest.mark.parametrize("stale", [[], [DriverResult(0)]])
def test_process_whose_checkpoint_failed_is_never_let_run(stale):
    driver = Driver(fails=DriverCall.CHECKPOINT, stale=stale)

    with pytest.raises(SnapshotError, match=r"process '.*' \(pid") as raised:
        park(driver)

    assert (raised.value.reason, driver.states[PIDS[1]]) == (Reason.GPU_STUCK, LOCKED)


def test_process_that_exits_during_the_checkpoint_does_not_cost_the_others(monkeypatch):
    driver = Driver(fails=DriverCall.CHECKPOINT)

    def is_alive(pid):
        return pid == PIDS[0] or all(
            asked.call is not DriverCall.CHECKPOINT for asked in driver.asked
        )

    monkeypatch.setattr(passes.procfs, "is_alive", is_alive)

    with pytest.raises(SnapshotError, match="exited during") as raised:
        park(driver)

    assert (raised.value.reason, driver.states[PIDS[0]]) == (Reason.GPU_FAILED, RUNNING)


@pytest.mark.parametrize(("storage", "early"), [(None, [PIDS[:1]]), (Storage(()), [])])
def test_restore_starts_as_each_process_arrives_unless_from_custom_storage(storage, early):
    driver, seen = Driver(CHECKPOINTED), []

    def arriving():
        yield PIDS[0]
        seen.extend(request.pids for request in driver.asked if request.call is DriverCall.RESTORE)
        yield PIDS[1]

    passes.resume(driver, arriving(), storage=storage)

    assert seen == early
    assert [request.pids for request in driver.asked if request.call is DriverCall.UNLOCK] == [PIDS]
    assert set(driver.states.values()) == {RUNNING}
