"""Upload a save while it is still being packed, and only what the one before it lacks.

All saves of one running program share an upload and its key, and a blob holds one pack.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.linux import atomicfile, locks, syscalls
from warmpod.snapshot import ondisk
from warmpod.snapshot.ondisk import Layout
from warmpod.store import secret
from warmpod.store.local import ON_DEMAND, Store
from warmpod.transfer import artifact, blobs, crypto, push, resumable
from warmpod.transfer.artifact import Descriptor
from warmpod.transfer.backends.folder import FolderStore
from warmpod.transfer.backends.interface import Blob
from warmpod.transfer.resumable import OnProgress
from warmpod.transfer.shared import SharedStore

_POLL = 0.02


def ledgers(settings: Settings) -> SharedStore:
    """Without a shared store, a pod can resume on the same node."""
    if settings.store.shared:
        return SharedStore(settings)
    folder = FolderStore(Store(settings.store_dir).own_folder("ledgers"))
    return SharedStore(settings, folder, [crypto.EncryptionKey(secret.of_node(settings))])


def send(
    settings: Settings, namespace: str, staged: str, earlier_id: str, progress: OnProgress
) -> int:
    """`staged` is the directory that the capture is filling. Returns the bytes that were sent."""
    shared = SharedStore(settings)
    descriptor = artifact.new_descriptor(os.path.basename(staged), b"", settings.security.encrypt)
    digests: dict[int, str] = {}
    earlier = shared.descriptor(earlier_id) if earlier_id else None
    if earlier and bool(earlier.descriptor.data_key) == settings.security.encrypt:
        descriptor = replace(earlier.descriptor, id=descriptor.id, digests=())
        digests = {blob.index: blob.sha256 for blob in earlier.blobs}
    else:
        shared.mark(descriptor)
    sent = 0

    def count(done: int, _: int) -> None:
        nonlocal sent
        sent = done
        # How much there will be is not known while it is packed.
        progress(done, done + 1)

    def move(job: tuple[Blob, blobs.BlobFiles], advance: blobs.Advance) -> None:
        blob, files = job
        digests[blob.index] = push.send_blob(shared.remote, files, descriptor, blob, advance)

    with _followed(settings, namespace, staged) as layout:
        resumable.run(move, _new_packs(layout, descriptor, digests), 0, 0, count)
        found = ondisk.load(layout.path, "", "")
        push.require_ready(found)
        assert found.manifest
        descriptor = replace(descriptor, manifest=atomicfile.read_bytes(layout.manifest))
        whole = artifact.Artifact(descriptor, found.manifest, found.manifest.size)
        files = blobs.BlobFiles.of(layout, found.manifest)
        missing = push.missing(shared.remote, whole, digests)
        resumable.run(move, [(blob, files) for blob in missing], sent, 0, count)
    shared.describe(whole.with_digests([digests[blob.index] for blob in whole.blobs]))
    return sent


@contextmanager
def _followed(settings: Settings, namespace: str, staged: str) -> Iterator[Layout]:
    """By a descriptor, because the directory is moved when the save is published."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(locks.held(staged, shared=True))
        except FileNotFoundError:
            found = Store(settings.store_dir).with_id(namespace, "", os.path.basename(staged))
            if found is None:
                raise _given_up() from None
            folder = stack.enter_context(locks.held(found.layout.path, shared=True))
        yield Layout(syscalls.through(folder))


def _given_up() -> SnapshotError:
    return SnapshotError(Reason.INTERRUPTED, "the save was given up")


def _new_packs(
    layout: Layout, descriptor: Descriptor, known: dict[int, str]
) -> Iterator[tuple[Blob, blobs.BlobFiles]]:
    """Each pack as soon as it has been written, until the manifest has been too."""
    seen: set[str] = set()
    while True:
        is_sealed = os.path.exists(layout.manifest_sum)
        if not os.stat(layout.path).st_nlink:
            raise _given_up()
        new = set(layout.packs()) - seen
        seen |= new
        for name in new:
            # A link to an earlier save's pack is removed again if none of it is needed.
            with suppress(FileNotFoundError):
                status = os.stat(f"{layout.path}/{name}")
                for blob in artifact.blobs_of_file(descriptor, name, "", 0, status.st_size):
                    if blob.index not in known and status.st_nlink == 1:
                        yield blob, blobs.BlobFiles(layout, {name: (0, status.st_size)})
        if is_sealed:
            return
        time.sleep(_POLL)


def discard(settings: Settings, namespace: str, save_id: str) -> None:
    if settings.store.shared:
        SharedStore(settings).remove(save_id)
    store = Store(settings.store_dir)
    if found := store.with_id(namespace, "", save_id):
        store.remove(found)


def discard_copies(settings: Settings, shared: SharedStore) -> None:
    """Remove this node's copies of the saves that have left the shared store."""
    store = Store(settings.store_dir)
    for found in store.each(workload=ON_DEMAND):
        is_copy = found.manifest and found.manifest.save and found.manifest.save.is_shared
        if is_copy and not found.is_pinned and not shared.ids(found.id):
            # One that is being uploaded is locked.
            store.remove(found, wait=False)
