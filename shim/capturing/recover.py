"""Carry out a container's undo records: thaw it, give it its GPU back, and let it serve.

If this fails, the records stay and the supervisor runs it again.
"""

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Reason
from warmpod.gpu import gpu_state, loan
from warmpod.lifecycle import messages, steps
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import Undo
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.linux import procfs
from warmpod.shim import gpu_queue
from warmpod.shim.capturing import pause
from warmpod.shim.oci.runc import Runc
from warmpod.shim.starting import rollback
from warmpod.shim.supervision import Supervision
from warmpod.shim.workload.hooks import Hooks


def main(folder: StateDir, supervision: Supervision) -> None:
    plan, runc = folder.read_plan(), Runc(folder)
    if Undo.DISCARD in folder.read_state().undo:
        rollback.discard(folder)
    init = runc.pid()
    # A dump that has outlived its worker holds the lock until it ends.
    steps.begin(Step.RECOVER, pause.time_limit(plan, init))
    with locked(folder.lock):
        if Undo.WAKE in folder.read_state().undo:
            _wake(folder, plan, runc, init)
        try:
            if init:
                _undo(folder, plan, runc, init)
        except SnapshotError as failure:
            outcome = failure.outcome(Event.NOT_CAPTURED)
            folder.update(lambda now: now.reporting(outcome))
        loan.repay(folder, plan.settings)
        folder.set(undo=frozenset())
    supervision.say(messages.Done())


def _wake(folder: StateDir, plan: Plan, runc: Runc, init: int) -> None:
    """Its sleep worker has died."""
    outcomes = []
    try:
        if not init or Undo.PAGES in folder.read_state().undo:
            raise SnapshotError(Reason.INTERRUPTED, "its sleep worker died, and took it along")
        if plan.container.gpus:
            usual = plan.settings.sleep.wake_timeout
            gpu_queue.wait_to_wake(folder, plan, lambda: usual if procfs.is_alive(init) else 0)
            gpu_state.unwind(plan, init)
            Hooks(folder, plan, runc, init).resume_after_sleep()
    except SnapshotError as failure:
        runc.kill()
        if init or not folder.read_state().is_stopping:
            outcomes.append(failure.outcome(Event.WAKE_FAILED))
    folder.update(lambda now: now.woken(*outcomes))


def _undo(folder: StateDir, plan: Plan, runc: Runc, init: int) -> None:
    state = folder.read_state()
    owed = state.undo
    if state.final_save:
        pause.end_frozen(runc, init)
        return
    if Undo.THAW in owed:
        runc.thaw()
        if Undo.GPU_IN_FILES in owed:
            runc.kill()
            raise SnapshotError(Reason.GPU_STUCK, "the worker that held its GPU memory has died")
        try:
            gpu_state.unwind(plan, init)
        except SnapshotError as failure:
            runc.kill()
            raise SnapshotError(Reason.GPU_STUCK, failure.detail) from None
        folder.undone(Undo.THAW)
    if Undo.HOOKS in owed:
        Hooks(folder, plan, runc, init).resume_source(has_engine=True)
