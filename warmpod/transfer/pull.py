"""Fetch an artifact into the node's store. An interrupted fetch resumes where it stopped."""

import os
import shutil
import time
from contextlib import suppress

from warmpod.api.errors import SnapshotError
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
from warmpod.transfer.resumable import INCOMING, LOG, Progress


def run(
    settings: Settings,
    source: BlobSource,
    artifact: Artifact,
    progress: Progress,
    image: str = "",
    manual: bool = False,
) -> Snapshot:
    """`image` is the image reference to record, if the artifact came from one.

    With `manual`, a local copy that is damaged or set aside is replaced.
    """
    store, manifest = Store(settings.store_dir), artifact.manifest
    staged = Layout(os.path.join(store.own_folder(INCOMING), artifact.descriptor.id))
    with resumable.log_at(staged.path + LOG) as log:
        found = store.with_id(manifest.namespace, manifest.container, artifact.descriptor.id)
        if found is None or (manual and not _is_intact(found)):
            _fill(settings, source, artifact, staged, log, progress)
            if found:
                store.remove(found)
            found = store.admit(staged, manifest, _workload(settings, artifact), is_fresh=False)
        resumable.discard(staged.path + LOG)
    if image:
        atomicfile.write(found.layout.arrival, Arrival(found.images | {image: time.time()}))
    return found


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
                resumable.sweep_folder(settings, INCOMING, age=0)
            gc.make_room(settings, artifact.size)
            os.mkdir(staged.path, 0o700)
            staged.make_folders(artifact.manifest)
            files.allocate()
            log.add(heading)
        missing = [blob for blob in artifact.blobs if str(blob.index) not in log.lines]
        resumable.run(move, missing, artifact.size_without(missing), artifact.size, progress)
        steps.begin(Step.PULL_MANIFEST)
        # Nothing is synced: a pod is waiting, and every restore checks what it reads.
        atomicfile.write(staged.arrival, Arrival())
        ondisk.write_manifest(staged, artifact.descriptor.manifest)
    except (SnapshotError, OSError) as error:
        if not resumable.is_transient(error):
            resumable.discard(staged.path + LOG)
        raise


def _is_intact(found: Snapshot) -> bool:
    if found.state is SnapshotState.READY:
        with suppress(SnapshotError):
            verify(found)
            return True
    return False


def _workload(settings: Settings, artifact: Artifact) -> str:
    """A snapshot from before format 3 fits only on the node that captured it."""
    if portable := artifact.manifest.portable_key:
        return fingerprint.portable_digest(portable, secret.of_node(settings))
    return fingerprint.digest(artifact.manifest.key)
