"""After a failed `create`, make the container what containerd asked for, to start cold."""

import os

from warmpod.lifecycle.plan import StateDir
from warmpod.linux import atomicfile, cgroups
from warmpod.shim.fs import journal
from warmpod.shim.oci import spec
from warmpod.shim.oci.runc import Runc


def main(folder: StateDir) -> int:
    runc = Runc(folder)
    runc.end_orphans()
    bundle = runc.launch.bundle
    atomicfile.remove(folder.restored)
    original = spec.original(folder, bundle)
    spec.write(bundle, original)
    # runc knows nothing of a restore's processes until CRIU has finished.
    cgroups.empty(original, os.path.basename(folder.path))
    runc.delete(spec.rootfs(original, bundle))
    if runc.launch.is_crun:
        cgroups.remove_cruns_own(original)
    # runc refuses to write over one.
    atomicfile.remove(runc.launch.option("--pid-file"))
    if os.path.exists(folder.dirty):
        journal.take_back(folder)
    atomicfile.remove(folder.released)
    atomicfile.remove(folder.killed)
    spec.write(bundle, spec.for_cold_start(original, folder, folder.read_plan()))
    return 0
