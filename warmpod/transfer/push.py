"""Send a snapshot's blobs to a store. Nobody sees them until its descriptor has been written."""

import base64
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_size
from warmpod.lifecycle import steps
from warmpod.lifecycle.steps import Step
from warmpod.linux import atomicfile, parallel
from warmpod.snapshot import checksums
from warmpod.snapshot.ondisk import Snapshot, SnapshotState
from warmpod.store import local
from warmpod.store.local import Store
from warmpod.transfer import artifact, blobs, resumable
from warmpod.transfer.artifact import Artifact, Descriptor
from warmpod.transfer.backends.interface import THREADS, Blob, Remote
from warmpod.transfer.resumable import Log, OnProgress

# An upload with no descriptor after a day counts as abandoned, so it may resume only well before.
ABANDONED_AFTER = 86400
_RESUMED_WITHIN = ABANDONED_AFTER / 4


def require_ready(found: Snapshot) -> None:
    if found.state is not SnapshotState.READY or found.manifest is None:
        raise SnapshotError(
            Reason.SNAPSHOT_UNUSABLE, f"snapshot {found.id} stays here: {found.problem}"
        )


@contextmanager
def checked(found: Snapshot) -> Iterator[None]:
    """Verify a snapshot, and keep it from being removed while it is sent."""
    require_ready(found)
    assert found.manifest
    if found.manifest.size > artifact.MAX_SIZE:
        detail = f"snapshot {found.id} is larger than {format_size(artifact.MAX_SIZE)}"
        raise SnapshotError(Reason.SNAPSHOT_UNUSABLE, detail)
    with local.reading(found.layout):
        local.verify(found)
        yield


def run(
    settings: Settings,
    remote: Remote,
    name: str,
    found: Snapshot,
    protect: Callable[[Artifact], bytes],
    progress: OnProgress,
    announce: Callable[[Descriptor], None] = lambda _: None,
) -> Artifact:
    """`protect` gives the record that is stored. `announce` is called before any blob is sent."""
    job = f"{found.id} {remote} {name} {settings.security.encrypt}"
    folder = Store(settings.store_dir).own_folder(resumable.OUTGOING)
    path = os.path.join(folder, checksums.of_bytes(job.encode()))
    with checked(found), resumable.log_at(path) as log:
        packed, digests = _resumed(log, artifact.of(found, settings.security.encrypt))
        announce(packed.descriptor)
        files, unsent = (
            blobs.BlobFiles.of(found.layout, packed.manifest),
            missing(remote, packed, digests),
        )

        def move(blob: Blob, advance: blobs.Advance) -> None:
            digests[blob.index] = send_blob(remote, files, packed.descriptor, blob, advance)
            log.add(f"{blob.index} {digests[blob.index]}")

        resumable.run(move, unsent, packed.size_without(unsent), packed.size, progress)
        whole = packed.with_digests([digests[blob.index] for blob in packed.blobs])
        # If this fails, a retry finds every blob in the store, and so overwrites none.
        remote.write(name, protect(whole), whole.blobs)
        atomicfile.remove(path)
    return whole


def missing(remote: Remote, packed: Artifact, digests: dict[int, str]) -> list[Blob]:
    """`digests` are those of the blobs that have been sent, by their index."""

    def is_there(blob: Blob) -> bool:
        digest = digests.get(blob.index)
        return digest is not None and remote.has_blob(msgspec.structs.replace(blob, sha256=digest))

    every = packed.blobs
    found = parallel.each(is_there, every, THREADS)
    return [blob for blob, is_sent in zip(every, found, strict=True) if not is_sent]


def send_blob(
    remote: Remote,
    files: blobs.BlobFiles,
    descriptor: Descriptor,
    blob: Blob,
    advance: blobs.Advance,
) -> str:
    """Returns its digest."""
    steps.begin(Step.PUSH_BLOB)
    content = blobs.BlobReader(files, descriptor, blob, advance)
    remote.put_blob(blob, content)
    return content.sha256()


def _resumed(log: Log, fresh: Artifact) -> tuple[Artifact, dict[int, str]]:
    with suppress(ValueError, IndexError):
        began, text = log.lines[0].split()
        descriptor = msgspec.msgpack.decode(base64.b64decode(text), type=Descriptor)
        is_recent = time.time() - float(began) < _RESUMED_WITHIN
        if is_recent and descriptor.manifest == fresh.descriptor.manifest:
            sent = {int(index): digest for index, digest in map(str.split, log.lines[1:])}
            return msgspec.structs.replace(fresh, descriptor=descriptor), sent
    log.clear()
    text = base64.b64encode(msgspec.msgpack.encode(fresh.descriptor)).decode()
    log.add(f"{time.time():.0f} {text}")
    return fresh, {}
