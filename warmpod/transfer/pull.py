"""Fetch an artifact into the node's store. An interrupted fetch resumes where it stopped."""

import os
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.settings import Settings
from warmpod.lifecycle import steps
from warmpod.lifecycle.steps import Step
from warmpod.linux import atomicfile
from warmpod.snapshot import fingerprint, memory_map, ondisk, tolerances
from warmpod.snapshot.ondisk import Arrival, Layout, Snapshot, SnapshotState
from warmpod.store import gc, incoming, local, secret
from warmpod.store.local import Store, verify
from warmpod.transfer import blobs, pieces, resumable
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.backends.interface import FETCH_THREADS, BlobSource, RangeSource
from warmpod.transfer.pieces import Piece
from warmpod.transfer.resumable import INCOMING, LOG, OnProgress

# Called once a restore can begin, with where the snapshot will be and where it is meanwhile.
OnUsable = Callable[[str, str], None]


def run(
    settings: Settings,
    source: BlobSource,
    artifact: Artifact,
    progress: OnProgress,
    image: str = "",
    manual: bool = False,
    usable: OnUsable | None = None,
) -> Snapshot:
    """`image` is the image reference to record, if the artifact came from one.

    With `manual`, a local copy that is damaged or set aside is replaced.
    """
    store, manifest = Store(settings.store_dir), artifact.manifest
    staged = Layout(os.path.join(store.own_folder(INCOMING), artifact.descriptor.id))
    workload = _workload(settings, artifact)

    def describe() -> None:
        steps.begin(Step.PULL_MANIFEST)
        # Nothing is synced: a pod is waiting, and every restore checks what it reads.
        atomicfile.write(staged.arrival, Arrival({image: time.time()} if image else {}))
        ondisk.write_manifest(staged, artifact.descriptor.manifest)
        if usable:
            usable(store.place_for(staged, manifest, workload), staged.path)

    with resumable.log_at(staged.path + LOG) as log:
        found = store.with_id(manifest.namespace, manifest.container, artifact.descriptor.id)
        if found is None or (manual and not _is_intact(found)):
            try:
                _prepare(settings, artifact, staged, log)
                _Fetch(source, artifact, staged, log, describe).run(progress)
            except (SnapshotError, OSError) as error:
                with suppress(OSError):
                    log.add(incoming.failure_line(as_snapshot_error(error)))
                if not resumable.is_transient(error):
                    store.discard(staged)
                    # A restore that is on its way learns the cause from the log.
                    if not usable:
                        atomicfile.remove(staged.path + LOG)
                raise
            if found:
                store.remove(found)
            with local.unread(staged):
                found = store.admit(staged, manifest, workload, is_fresh=False)
        store.discard(staged)
        atomicfile.remove(staged.path + LOG)
    if image:
        atomicfile.write(found.layout.arrival, Arrival(found.images | {image: time.time()}))
    return found


def _prepare(settings: Settings, artifact: Artifact, staged: Layout, log: resumable.Log) -> None:
    # After a reboot the log may claim bytes that never reached the disk.
    boot_id = atomicfile.read_text("/proc/sys/kernel/random/boot_id").strip()
    heading = f"{artifact.descriptor.upload} {boot_id}"
    if log.lines[:1] == [heading] and os.path.isdir(staged.path):
        # An earlier failure must not stay the last line.
        log.add(heading)
        return
    Store(settings.store_dir).discard(staged)
    log.clear()
    if gc.lacking(settings, artifact.size):
        resumable.sweep_folder(settings, INCOMING, age=0)
    gc.make_room(settings, artifact.size)
    os.mkdir(staged.path, 0o700)
    staged.make_folders(artifact.manifest)
    blobs.BlobFiles.of(staged, artifact.manifest).allocate()
    log.add(heading)


class _Fetch:
    """`describe` is called once all but the packs has arrived."""

    def __init__(
        self,
        source: BlobSource,
        artifact: Artifact,
        staged: Layout,
        log: resumable.Log,
        describe: Callable[[], None],
    ) -> None:
        self._source, self._artifact, self._staged, self._log = source, artifact, staged, log
        self._files, self._describe = blobs.BlobFiles.of(staged, artifact.manifest), describe
        self._received, self._lock = incoming.Received(artifact.manifest), threading.Lock()
        extents = incoming.extents(artifact.manifest)
        self._awaited = [extent for name, extent in extents.items() if not ondisk.is_pack(name)]
        self._packs: list[str] | None = None

    def run(self, progress: OnProgress) -> None:
        artifact = self._artifact
        self._note(*self._log.lines)
        has_ranges = isinstance(self._source, RangeSource)
        every = pieces.of(artifact, has_ranges)
        missing = [piece for piece in every if not self._received.has(piece.start, piece.end)]
        done = artifact.size - sum(piece.end - piece.start for piece in missing)
        order = pieces.in_order(artifact, missing, lambda: self._packs)
        threads = FETCH_THREADS if has_ranges else 0
        resumable.run(self._move, order, done, artifact.size, progress, threads)

    def _move(self, piece: Piece, advance: blobs.Advance) -> None:
        def advance_visibly(size: int) -> None:
            advance(size)
            self._log.touch()

        steps.begin(Step.PULL_BLOB)
        if isinstance(self._source, RangeSource):
            opening = self._source.open_range(piece.blob, piece.offset, piece.stored)
        else:
            opening = self._source.open_blob(piece.blob)
        with opening as stream:
            blobs.receive(self._files, self._artifact, piece, stream, advance_visibly)
        self._log.add(line := incoming.range_line(piece.start, piece.end))
        self._note(line)

    def _note(self, *lines: str) -> None:
        with self._lock:
            self._received.note(lines)
            self._awaited = [extent for extent in self._awaited if not self._received.has(*extent)]
            if self._packs is None and not self._awaited:
                self._describe()
                self._packs = _in_load_order(self._staged)


def _in_load_order(staged: Layout) -> list[str]:
    """Without a memory map that can be read, any order serves. A restore will say what is wrong."""
    with suppress(OSError, ValueError, struct.error):
        batches = memory_map.batches(staged.memory_map)
        packs = dict.fromkeys(step.pack for batch in batches for step in batch.steps)
        return list(map(ondisk.pack_name, packs))
    return []


def _is_intact(found: Snapshot) -> bool:
    if found.state is SnapshotState.READY:
        with suppress(SnapshotError):
            verify(found)
            return True
    return False


def _workload(settings: Settings, artifact: Artifact) -> str:
    """A snapshot from before format 3 fits only on the node that captured it."""
    if artifact.manifest.portable_key:
        return tolerances.folder(artifact.manifest, secret.of_node(settings))
    return fingerprint.digest(artifact.manifest.key)
