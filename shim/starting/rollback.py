"""After a failed `create`, make the container what containerd asked for, to start cold."""

import os
from contextlib import suppress

from warmpod.api.errors import Overdue, SnapshotError
from warmpod.api.events import Reason
from warmpod.gpu import loan
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import Plan, failure_outcome
from warmpod.lifecycle.state import STARTING, Phase, Undo
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.linux import atomicfile, cgroups
from warmpod.shim.fs import journal
from warmpod.shim.oci import spec
from warmpod.shim.oci.runc import Runc


def record(folder: StateDir, plan: Plan, failure: SnapshotError) -> None:
    """Say why the start is cold, unless that has been said. A full disk must not stop it."""
    outcome, phases = failure_outcome(plan, failure), (*STARTING, Phase.GATED)
    with suppress(OSError):
        folder.update(lambda now: now.ended(phases, outcome, isinstance(failure, Overdue)))


def discard(folder: StateDir) -> None:
    """End a container whose detached restore has failed. The next has its own root filesystem."""
    with locked(folder.lock):
        if Undo.DISCARD not in folder.read_state().undo:
            return
        runc = Runc(folder)
        runc.kill()
        cgroups.empty(spec.original(folder, runc.launch.bundle), folder.container_id)
        loan.repay(folder, folder.read_plan().settings)
        if os.path.exists(folder.journal):
            # The pod may have gone, with its namespaces and volumes.
            with suppress(FileNotFoundError):
                journal.take_back(folder, with_rootfs=False)
            journal.close(folder)
        folder.undone(Undo.DISCARD)


def main(folder: StateDir) -> int:
    steps.begin(Step.ROLLBACK)
    if folder.read_state().restored_at:
        # `create` died after its commit. The empty update writes the wrapper's marker.
        folder.set()
        journal.close(folder)
        return 0
    plan, runc = folder.read_plan(), Runc(folder)
    record(folder, plan, SnapshotError(Reason.INTERRUPTED, "the runtime wrapper's worker died"))
    if os.path.exists(folder.detached):
        discard(folder)
        return 0
    runc.end_orphans()
    bundle = runc.launch.bundle
    original = spec.original(folder, bundle)
    spec.write(bundle, original)
    # runc knows nothing of a restore's processes until CRIU has finished.
    cgroups.empty(original, folder.container_id)
    loan.repay(folder, plan.settings)
    runc.delete()
    if runc.launch.is_crun:
        cgroups.remove_cruns_own(original)
    # runc refuses to write over one.
    atomicfile.remove(runc.launch.option("--pid-file"))
    if os.path.exists(folder.journal):
        journal.take_back(folder)
    spec.write(bundle, spec.for_cold_start(original, folder, plan))
    folder.set(is_released=False, is_killed=False, undo=frozenset())
    return 0
