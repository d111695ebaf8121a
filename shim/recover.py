"""Leave a container as it would be without warmpod: thawed, on its GPU, and not waiting for us.

The proxy runs this after a capture or a checkpoint, however that ended, and for each container
when it starts.
"""

import os

from warmpod.api.errors import SnapshotError
from warmpod.gpu import gpu_state
from warmpod.lifecycle.plan import StateDir
from warmpod.linux import atomicfile, processes
from warmpod.shim import control, pause
from warmpod.shim.hooks import Hooks
from warmpod.shim.oci.runc import Runc
from warmpod.store.local import Store

_POLL = 0.1


def main(folder: StateDir) -> int:
    plan, runc = folder.read_plan(), Runc(folder)
    if not (init := runc.pid()):
        return 0
    with pause.locked(folder.lock):
        if os.path.exists(folder.paused):
            runc.thaw()
            # A dump that outlived its capture may have made the staging folder anew.
            Store(plan.settings.store_dir).sweep()
            try:
                gpu_state.unwind(plan, init)
            except SnapshotError:
                runc.kill()
                raise
            finally:
                atomicfile.remove(folder.paused)
        if os.path.exists(folder.prepared):
            Hooks(folder, plan, runc, init).resume_donor(has_engine=True)
    control_dir = plan.container.control_dir
    if control_dir and not os.path.exists(folder.released):
        # A workload may clear the folder when it starts, so an early answer would be lost.
        while not control.is_ready(init, control_dir):
            if processes.exits_within(init, _POLL):
                return 0
        control.release(folder, init, control_dir)
    return 0
