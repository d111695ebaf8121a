"""Write the archive that the kubelet's checkpoint API asks for. The container runs on."""

import os

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.lifecycle import messages
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.linux import trees
from warmpod.linux.syscalls import closing
from warmpod.shim.capturing.pause import Pause, report_kill
from warmpod.shim.fs import changes, files
from warmpod.shim.fs.overlay import Overlay
from warmpod.shim.oci import spec
from warmpod.shim.oci.runc import Runc
from warmpod.shim.supervision import Supervision
from warmpod.snapshot import archive, inputs
from warmpod.snapshot.ondisk import Layout
from warmpod.snapshot.volumes import VolumeKind
from warmpod.store import local
from warmpod.store.local import Store


def main(folder: StateDir, supervision: Supervision) -> None:
    done = messages.Done()
    try:
        _checkpoint(folder, supervision.receive(archive.CheckpointRequest))
    except SnapshotError as failure:
        report_kill(folder, failure)
        done = messages.Done(failure.reason, failure.detail)
    supervision.say(done)


def _checkpoint(folder: StateDir, order: archive.CheckpointRequest) -> None:
    plan, runc = folder.read_plan(), Runc(folder)
    if not (init := runc.pid()):
        raise SnapshotError(Reason.INTERRUPTED, "the container is not running")
    pause = Pause(folder, plan, runc, init)
    with Store(plan.settings.store_dir).staging() as staged:
        with locked(folder.lock) as lock, pause.held() as gpu:
            pause.dump(staged.images, lock, order.timeout)
            pause.begin(Step.SAVE_FILES)
            scratch = _save_files(plan, pause.rootfs, staged)
        pause.begin(Step.PACK)
        size = sum(os.path.getsize(os.path.join(staged.path, name)) for name in staged.present())
        local.require_room(os.path.dirname(order.location), size, plan.settings.store.min_free)
        original = spec.original(folder, runc.launch.bundle)
        archive.write(staged, order, original, folder.criu_work, gpu, scratch)


def _save_files(plan: Plan, rootfs: str, staged: Layout) -> tuple[str, ...]:
    """Shared memory is part of a process. Other volumes are not part of a checkpoint."""
    floor = plan.settings.store.min_free
    with (
        closing(os.open(rootfs, os.O_PATH)) as root,
        changes.writing(staged.rootfs_changes, root, "/", floor) as writer,
    ):
        files.save_writable_layer(Overlay.at(rootfs), writer)
    shared = [volume for volume in plan.container.volumes if volume.kind is VolumeKind.SHM]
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
