"""Put a snapshot's files in place, so that all of it can be taken back for a cold start."""

import os
import stat
from tarfile import TarInfo
from typing import NamedTuple

import msgspec

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Floor
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import RestorePlan
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.linux import atomicfile, trees
from warmpod.linux.oci import Spec
from warmpod.linux.syscalls import closing, is_in_ram
from warmpod.shim.fs import changes
from warmpod.shim.fs.overlay import Overlay
from warmpod.shim.oci import spec
from warmpod.shim.oci.pod_state import PodState
from warmpod.snapshot import inputs
from warmpod.snapshot.inputs import Inputs, VolumeInputs
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Layout
from warmpod.snapshot.volumes import Volume, VolumeKind, is_ignored, mounts_below

_WORTH_CHARGING = 64 << 10


class VolumeEdit(msgspec.Struct, frozen=True):
    source: str
    # What the restore adds. Removing these and applying the backup puts the volume back.
    added: list[bytes]
    backup: str


class Unfilled(NamedTuple):
    """A file in RAM. Its content must be charged to the container, which does not exist yet."""

    source: str
    archive: str
    entry: TarInfo

    def fill(self) -> None:
        with closing(os.open(self.source, os.O_PATH)) as root:
            changes.fill(self.archive, self.entry, root)


class Before(msgspec.Struct, frozen=True):
    pod: PodState
    overlay: Overlay
    upper_entries: list[bytes]
    volumes: list[VolumeEdit]


def change_files(
    folder: StateDir,
    plan: RestorePlan,
    layout: Layout,
    known: Inputs,
    manifest: Manifest,
    original: Spec,
    bundle: str,
) -> tuple[Before, list[Unfilled]]:
    """The journal is written before the first change."""
    overlay = Overlay.at(spec.rootfs(original, bundle))
    work = [(overlay.rootfs, layout.rootfs_changes, changes.listing(layout.rootfs_changes))]
    edits = []
    volumes = {volume.destination: volume for volume in plan.container.volumes}
    for index, destination in enumerate(manifest.scratch):
        volume, archive = volumes[destination], layout.volume_changes(index)
        with inputs.opened(volume) as root:
            if plan.container.attempt and volume.kind is VolumeKind.EMPTY_DIR:
                _require_no_strangers(root, volume, known[destination], plan.ignore_paths)
            entries = _needed(root, volume, changes.listing(archive), known[destination], plan)
            if entries:
                _require_no_mounts(volume, entries)
                edits.append(_back_up(root, volume, entries, f"{folder.volume_backups}-{index}"))
                work.append((volume.source, archive, entries))
    before = Before(PodState.read(original), overlay, os.listdir(os.fsencode(overlay.upper)), edits)
    atomicfile.write_bytes(folder.journal, msgspec.msgpack.encode(before))
    steps.begin(Step.RESTORE_FILES)
    unfilled = []
    for source, archive, entries in work:
        large = [entry for entry in entries if entry.size >= _WORTH_CHARGING]
        if large and not is_in_ram(source):
            large = []
        # CRIU compares the build id of a program.
        later = [entry for entry in large if not changes.is_program(archive, entry)]
        with closing(os.open(source, os.O_PATH)) as root:
            changes.apply(archive, entries, root, set(later))
        unfilled += [Unfilled(source, archive, entry) for entry in later]
    return before, unfilled


def close(folder: StateDir) -> None:
    atomicfile.remove(folder.journal)
    for name in os.listdir(folder.path):
        if (path := os.path.join(folder.path, name)).startswith(folder.volume_backups):
            os.unlink(path)


def take_back(folder: StateDir, with_rootfs: bool = True) -> None:
    before = msgspec.msgpack.decode(atomicfile.read_bytes(folder.journal), type=Before)
    before.pod.put_back_names()
    before.pod.remove_new_objects()
    if with_rootfs:
        before.overlay.reset(before.upper_entries)
    for edit in before.volumes:
        with closing(os.open(edit.source, os.O_PATH)) as root:
            for path in map(os.fsdecode, reversed(edit.added)):
                if trees.status_of(root, path):
                    with changes.parent_of(root, path) as (parent, name):
                        changes.remove(parent, name)
            changes.apply(edit.backup, changes.listing(edit.backup), root)
    close(folder)


def _require_no_strangers(
    root: int, volume: Volume, saved: VolumeInputs, ignored: tuple[str, ...]
) -> None:
    """After a restart, an emptyDir may hold data that a cold start would load."""
    known = set(saved.known)
    for path, status in trees.walk(root, ".", changes.MAX_ENTRIES):
        if stat.S_ISREG(status.st_mode) and os.fsencode(path) not in known:
            _refuse_unless_ignored(volume, path, "was left by the last run", ignored)


def _require_no_mounts(volume: Volume, entries: list[TarInfo]) -> None:
    """What is mounted below an emptyDir is not the pod's, so a restore must not change it."""
    mounts = (
        mounts_below([volume])[volume.destination] if volume.kind is VolumeKind.EMPTY_DIR else {}
    )
    for mount in mounts:
        for entry in entries:
            path = f"{changes.path_of(entry)}/"
            if path.startswith(f"{mount}/") or (mount.startswith(path) and not entry.isdir()):
                detail = f"{quoted(volume.inside(mount))} is a mount, where the source pod wrote"
                raise SnapshotError(Reason.FILES_CHANGED, detail)


def _needed(
    root: int, volume: Volume, entries: list[TarInfo], saved: VolumeInputs, plan: RestorePlan
) -> list[TarInfo]:
    """An entry may replace only what the source pod replaced. The rest may be a user's data."""
    outcomes = {os.fsdecode(path): checksum for path, checksum in saved.results.items()}
    replaced = {os.fsdecode(item.path) for item in saved.inputs}
    # The files of a resumed program replace whatever its init containers have made again.
    leftovers = plan.is_resume or (plan.container.attempt and volume.kind is VolumeKind.SHM)
    needed = []
    for entry in entries:
        path = changes.path_of(entry)
        status = trees.status_of(root, path)
        if status is None and changes.is_deletion(entry):
            continue
        # Another container may have the other end of it open.
        if status and entry.isfifo() and stat.S_ISFIFO(status.st_mode):
            continue
        if status and stat.S_ISREG(status.st_mode) and path not in replaced and not leftovers:
            wanted = outcomes.get(path)
            if wanted == inputs.LOG or wanted == inputs.checksum(root, path, inputs.Use.READ):
                continue
            _refuse_unless_ignored(volume, path, "differs from the source pod's", plan.ignore_paths)
        needed.append(entry)
    return needed


def _refuse_unless_ignored(
    volume: Volume, path: str, problem: str, ignored: tuple[str, ...]
) -> None:
    if not is_ignored(volume.inside(path), ignored):
        raise SnapshotError(Reason.FILES_CHANGED, f"{quoted(volume.inside(path))} {problem}")


def _back_up(root: int, volume: Volume, entries: list[TarInfo], backup: str) -> VolumeEdit:
    added = []
    with changes.writing(backup, root, volume.destination, Floor()) as writer:
        for entry in entries:
            path = changes.path_of(entry)
            status = trees.status_of(root, path)
            if status is None:
                added.append(os.fsencode(path))
            elif entry.isdir() and stat.S_ISDIR(status.st_mode):
                writer.add(path)
            else:
                writer.add_tree(path)
    return VolumeEdit(volume.source, added, backup)
