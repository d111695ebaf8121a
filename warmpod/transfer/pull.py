"""Fetch an artifact into the node's store. An interrupted fetch resumes where it stopped."""

import os
import shutil
import time
from contextlib import suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.lifecycle import steps
from warmpod.lifecycle.steps import Step
from warmpod.linux import atomicfile
from warmpod.snapshot import fingerprint, ondisk
from warmpod.snapshot.ondisk import Arrival, Layout, Snapshot, SnapshotState
from warmpod.store import gc, secret
from warmpod.store.local import Store, verify
from warmpod.transfer import blobs, resumable
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.backends.interface import Blob, BlobSource
from warmpod.transfer.resumable import Progress

_INCOMING = "incoming"
_LOG = ".log"
_KEPT_FOR = 86400


def run(
    settings: Settings,
    source: BlobSource,
    artifact: Artifact,
    progress: Progress,
    image: str = "",
    by_hand: bool = False,
) -> Snapshot:
    """`image` is the reference that led to it.

    Only `by_hand` is a copy that is here replaced, and then only if it is of no use as it is.
    """
    store, manifest = Store(settings.store_dir), artifact.manifest
    staged = Layout(os.path.join(store.own_folder(_INCOMING), artifact.descriptor.id))
    with resumable.log_at(staged.path + _LOG) as log:
        found = store.with_id(manifest.namespace, manifest.container, artifact.descriptor.id)
        if found is None or (by_hand and not _is_sound(found)):
            _fill(settings, source, artifact, staged, log, progress)
            if found:
                store.remove(found)
            found = store.admit(staged, manifest, _workload(settings, artifact), is_fresh=False)
        _discard(staged)
    if image:
        atomicfile.write(found.layout.arrival, Arrival(found.images | {image: time.time()}))
    return found


def sweep(settings: Settings, everything: bool = False) -> None:
    """Remove the fetches that nobody has taken up for a day."""
    for entry in list(os.scandir(Store(settings.store_dir).own_folder(_INCOMING))):
        with suppress(BlockingIOError, FileNotFoundError):
            if entry.name.endswith(_LOG) and (
                everything or entry.stat().st_mtime < time.time() - _KEPT_FOR
            ):
                with resumable.log_at(entry.path, wait=False):
                    _discard(Layout(entry.path.removesuffix(_LOG)))


def _fill(
    settings: Settings,
    source: BlobSource,
    artifact: Artifact,
    staged: Layout,
    log: resumable.Log,
    progress: Progress,
) -> None:
    files = blobs.BlobFiles(staged, artifact)

    def move(blob: Blob, advance: blobs.Advance) -> None:
        steps.begin(Step.PULL_BLOB)
        with source.open_blob(blob) as stream:
            blobs.receive(files, artifact, blob, stream, advance)
        log.add(str(blob.index))

    # After a reboot the log may claim bytes that never reached the disk.
    boot_id = atomicfile.read_text("/proc/sys/kernel/random/boot_id").strip()
    heading = f"{artifact.descriptor.upload} {boot_id}"
    try:
        if log.lines[:1] != [heading] or not os.path.isdir(staged.path):
            log.clear()
            shutil.rmtree(staged.path, ignore_errors=True)
            if gc.lacking(settings, artifact.size):
                sweep(settings, everything=True)
            gc.make_room(settings, artifact.size)
            os.mkdir(staged.path, 0o700)
            staged.make_folders(artifact.manifest)
            files.allocate()
            log.add(heading)
        missing = [blob for blob in artifact.blobs if str(blob.index) not in log.lines]
        left = sum(size for blob in missing for _, size in artifact.segments(blob))
        resumable.run(move, missing, artifact.size - left, artifact.size, progress)
        steps.begin(Step.PULL_MANIFEST)
        # Nothing is synced: a pod is waiting, and every restore checks what it reads.
        atomicfile.write(staged.arrival, Arrival())
        ondisk.write_manifest(staged, artifact.descriptor.manifest)
    except SnapshotError as failure:
        if failure.reason is not Reason.STORE_UNAVAILABLE:
            _discard(staged)
        raise
    except OSError:
        _discard(staged)
        raise


def _is_sound(found: Snapshot) -> bool:
    if found.state is SnapshotState.READY:
        with suppress(SnapshotError):
            verify(found)
            return True
    return False


def _workload(settings: Settings, artifact: Artifact) -> str:
    """One from before format 3 fits only on the node that captured it."""
    if portable := artifact.manifest.portable_key:
        return fingerprint.portable_digest(portable, secret.of_node(settings))
    return fingerprint.digest(artifact.manifest.key)


def _discard(staged: Layout) -> None:
    shutil.rmtree(staged.path, ignore_errors=True)
    atomicfile.remove(staged.path + _LOG)
