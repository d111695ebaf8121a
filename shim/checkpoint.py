"""Write the archive that the kubelet's checkpoint API asks for. The container runs on."""

import os

from warmpod import archive, inputs, records, store
from warmpod.errors import Refusal
from warmpod.plan import Folder, Plan
from warmpod.reasons import Event, Reason
from warmpod.shim.filesystem import changes, files, trees
from warmpod.shim.filesystem.overlay import Overlay
from warmpod.shim.line import Line
from warmpod.shim.pause import Pause, locked
from warmpod.shim.runtime import spec
from warmpod.shim.runtime.runc import Runc
from warmpod.snapshot import Layout
from warmpod.store import Store
from warmpod.syscalls import closing
from warmpod.volumes import Kind


def main(folder: Folder, order: str) -> int:
    line = Line()
    try:
        _checkpoint(folder, records.read(order, archive.Order))
    except Refusal as refusal:
        line.report(refusal.outcome(Event.NOT_CAPTURED))
        return 1
    return 0


def _checkpoint(folder: Folder, order: archive.Order) -> None:
    plan, runc = folder.read_plan(), Runc(folder)
    if not (init := runc.pid()):
        raise Refusal(Reason.INTERRUPTED, "the container is not running")
    pause = Pause(folder, plan, runc, init)
    with Store(plan.settings.store_dir).staging() as staged:
        with locked(folder.lock) as lock, pause.held() as gpu:
            pause.dump(staged.images, lock, order.timeout)
            scratch = _save_files(plan, pause.rootfs, staged)
        size = sum(os.path.getsize(os.path.join(staged.path, name)) for name in staged.present())
        store.require_room(os.path.dirname(order.location), size, plan.settings.store_min_free)
        original = spec.original(folder, runc.launch.bundle)
        archive.write(staged, order, original, folder.criu_work, gpu, scratch)


def _save_files(plan: Plan, rootfs: str, staged: Layout) -> tuple[str, ...]:
    """Shared memory is part of a process. Other volumes are not part of a checkpoint."""
    floor = plan.settings.store_min_free
    with (
        closing(os.open(rootfs, os.O_PATH)) as root,
        changes.writing(staged.rootfs_changes, root, "/", floor) as writer,
    ):
        files.save_writable_layer(Overlay.at(rootfs), writer)
    shared = [volume for volume in plan.container.volumes if volume.kind is Kind.SHM]
    for index, volume in enumerate(shared):
        with (
            inputs.opened(volume) as root,
            changes.writing(
                staged.volume_changes(index), root, volume.destination, floor
            ) as writer,
        ):
            for path, _ in trees.walk(root, ".", changes.MAX_ENTRIES + 1):
                writer.add(path)
    return tuple(volume.destination for volume in shared)
