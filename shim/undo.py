"""After a failed `create`, make the container what containerd asked for, to start cold."""

import os

from warmpod import records
from warmpod.plan import Folder
from warmpod.shim.filesystem import journal
from warmpod.shim.runtime import cgroups, spec
from warmpod.shim.runtime.runc import Runc


def main(folder: Folder) -> int:
    runc = Runc(folder)
    runc.end_orphans()
    bundle = runc.launch.bundle
    records.remove(folder.restored)
    original = spec.original(folder, bundle)
    spec.write(bundle, original)
    # runc knows nothing of a restore's processes until CRIU has finished.
    cgroups.empty(original, os.path.basename(folder.path))
    runc.delete(spec.rootfs(original, bundle))
    if runc.launch.is_crun:
        cgroups.remove_cruns_own(original)
    # runc refuses to write over one.
    records.remove(runc.launch.option("--pid-file"))
    if os.path.exists(folder.dirty):
        journal.take_back(folder)
    records.remove(folder.released)
    records.remove(folder.killed)
    spec.write(bundle, spec.for_cold_start(original, folder, folder.read_plan()))
    return 0
