"""Carry out a container's undo records: thaw it, give it its GPU back, and let it serve.

If this fails, the records stay and the supervisor runs it again.
"""

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Reason
from warmpod.gpu import gpu_state
from warmpod.lifecycle import messages, steps
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import Undo
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.shim import pause
from warmpod.shim.hooks import Hooks
from warmpod.shim.oci.runc import Runc
from warmpod.shim.supervision import Supervision


def main(folder: StateDir, supervision: Supervision) -> None:
    plan, runc = folder.read_plan(), Runc(folder)
    init = runc.pid()
    # A dump that has outlived its worker holds the lock until it ends.
    steps.begin(Step.RECOVER, pause.time_limit(plan, init))
    with locked(folder.lock):
        try:
            if init:
                _undo(folder, plan, runc, init)
        except SnapshotError as failure:
            outcome = failure.outcome(Event.NOT_CAPTURED)
            folder.update(lambda now: now.reporting(outcome))
        folder.set(undo=frozenset())
    supervision.say(messages.Done())


def _undo(folder: StateDir, plan: Plan, runc: Runc, init: int) -> None:
    owed = folder.read_state().undo
    if Undo.THAW in owed:
        runc.thaw()
        try:
            gpu_state.unwind(plan, init)
        except SnapshotError as failure:
            runc.kill()
            raise SnapshotError(Reason.GPU_STUCK, failure.detail) from None
        folder.undone(Undo.THAW)
    if Undo.HOOKS in owed:
        Hooks(folder, plan, runc, init).resume_source(has_engine=True)
