"""The cluster's shared store, as records in a Remote.

snapshot-ID           a descriptor
latest-NAME           the newest automatic snapshot of one workload on one kind of host
hint-NAME             the same, by what is known of a pod before its containers exist
named-NAME            the newest that was given a certain name in a namespace
upload-TIME-ID-UPLOAD exists while blobs may have no descriptor
lease-SLOT-NAME       see lease.py
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError, WarmpodError, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.linux import parallel
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Snapshot
from warmpod.transfer import artifact, crypto, push, refs
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.backends import connect
from warmpod.transfer.backends.interface import THREADS, Remote
from warmpod.transfer.refs import Ref
from warmpod.transfer.resumable import Progress

_DESCRIPTOR = "snapshot-"
_UPLOAD = re.compile(rf"upload-(\d+)-({artifact.ID.pattern})-({artifact.UPLOAD.pattern})")
_PASSING = re.compile(r"(?:draft|lease|probe)-(\d+)-.*")
_ID_PREFIX = re.compile(r"[0-9a-f]{1,12}")
_UNSOUND = (Reason.SNAPSHOT_DAMAGED, Reason.SNAPSHOT_UNTRUSTED)


class _Pointer(msgspec.Struct, frozen=True):
    id: str
    created: float


class SharedStore:
    def __init__(self, settings: Settings, remote: Remote | None = None) -> None:
        self.remote = remote or connect.to_shared(settings)
        self.keys = crypto.require(settings.security.key_file)
        self._settings = settings

    def find(self, ref: Ref) -> Artifact | None:
        """Under each key, because a record's name depends on the one that sealed it."""
        names = [ref.record(key) for key in self.keys]
        pointers = parallel.each(self._pointer, names, THREADS)
        newest = max(filter(None, pointers), key=lambda pointer: pointer.created, default=None)
        return self.descriptor(newest.id) if newest else None

    def called(self, word: str, namespace: str) -> Artifact | None:
        """By a name in that namespace, or by an id or the start of one."""
        word = word.strip().lower()
        if found := self.find(refs.named(namespace, word)):
            return found
        if artifact.ID.fullmatch(word):
            return self.descriptor(word)
        ids = self.ids(word) if _ID_PREFIX.fullmatch(word) else []
        return self.descriptor(ids[0]) if len(ids) == 1 else None

    def get(self, word: str, namespace: str) -> Artifact:
        if not (found := self.called(word, namespace)):
            raise WarmpodError(
                f"{self.remote} has no one snapshot {quoted(word)}",
                "`warmpod ls --shared` lists them. With a name, give --namespace too.",
            )
        return found

    def ids(self, prefix: str = "") -> list[str]:
        names = (name.removeprefix(_DESCRIPTOR) for name in self.remote.names(_DESCRIPTOR + prefix))
        return sorted(filter(artifact.ID.fullmatch, names))

    def descriptor(self, snapshot_id: str) -> Artifact | None:
        if (data := self.remote.read(_DESCRIPTOR + snapshot_id)) is None:
            return None
        what = f"snapshot {snapshot_id} in {self.remote}"
        if (found := artifact.opened(self.keys, data, what)).descriptor.id != snapshot_id:
            raise SnapshotError(Reason.SNAPSHOT_UNTRUSTED, f"{what} was replaced by another")
        return found

    def descriptors(self) -> Iterator[tuple[str, Artifact | SnapshotError]]:
        for snapshot_id in self.ids():
            try:
                if found := self.descriptor(snapshot_id):
                    yield snapshot_id, found
            except SnapshotError as failure:
                if failure.reason is Reason.STORE_UNAVAILABLE:
                    raise
                yield snapshot_id, failure

    def publish(self, found: Snapshot, progress: Progress) -> Artifact:
        """The automatic snapshot that it supersedes is removed."""
        markers = []

        def announce(packed: Artifact) -> None:
            markers.append(f"upload-{time.time():.0f}-{found.id}-{packed.descriptor.upload}")
            self.write(markers[0], None)

        earlier = self._sound_descriptor(found.id)
        name, key = _DESCRIPTOR + found.id, self.keys[0]
        sent = push.run(self._settings, self.remote, name, found, key, progress, announce)
        replaced = {self._point(ref, sent) for ref in refs.of(sent.manifest)}
        # The snapshot is out. A store that cannot delete must not make that look like a failure.
        with suppress(SnapshotError):
            if earlier:
                self.remote.drop_blobs(earlier.descriptor.upload)
            for old in filter(
                None, map(self._sound_descriptor, filter(None, replaced - {found.id}))
            ):
                if _is_same_workload(old.manifest, sent.manifest):
                    self.remove(old.descriptor.id)
            self.sweep()
        return sent

    def remove(self, snapshot_id: str) -> None:
        if found := self._sound_descriptor(snapshot_id):
            # If this is cut short, the next sweep finishes it.
            marker = f"upload-0-{snapshot_id}-{found.descriptor.upload}"
            self.write(marker, None)
            self.remote.delete(_DESCRIPTOR + snapshot_id)
            self.remote.drop_blobs(found.descriptor.upload)
            self.remote.delete(marker)
            for name in (s.record(key) for s in refs.of(found.manifest) for key in self.keys):
                with suppress(SnapshotError):
                    if (pointer := self._pointer(name)) and pointer.id == snapshot_id:
                        self.remote.delete(name)
        else:
            self.remote.delete(_DESCRIPTOR + snapshot_id)

    def sweep(self, dry_run: bool = False) -> list[str]:
        """Clear up after uploads and donors that ended. Returns the ids of abandoned uploads."""
        long_ago, abandoned = time.time() - push.ABANDONED_AFTER, []
        for name in self.remote.names(""):
            if match := _UPLOAD.fullmatch(name):
                try:
                    descriptor = self.descriptor(match[2])
                except SnapshotError:
                    # It may be sealed with a key that this node does not have yet.
                    continue
                is_done = descriptor is not None and descriptor.descriptor.upload == match[3]
                if not is_done and int(match[1]) >= long_ago:
                    continue
                abandoned += [] if is_done else [match[2]]
                if not is_done and not dry_run:
                    self.remote.drop_blobs(match[3])
            elif not (match := _PASSING.fullmatch(name)) or int(match[1]) >= long_ago:
                continue
            if not dry_run:
                self.remote.delete(name)
        return abandoned

    def write(self, name: str, record: object) -> None:
        self.remote.write(name, self.protected(name, record))

    def protected(self, name: str, record: object) -> bytes:
        data = msgspec.json.encode(record)
        return crypto.protect(self.keys[0], name, data, self._settings.security.encrypt)

    def read(self, name: str) -> bytes | None:
        if (data := self.remote.read(name)) is None:
            return None
        return crypto.unprotect(self.keys, name, data, f"record {name} in {self.remote}")[0]

    def _pointer(self, name: str) -> _Pointer | None:
        data = self.read(name)
        return None if data is None else msgspec.json.decode(data, type=_Pointer)

    def _point(self, ref: Ref, sent: Artifact) -> str | None:
        """Unless a newer one is there. Returns the id that the record had."""
        name, before = ref.record(self.keys[0]), None
        try:
            before = self._pointer(name)
        except SnapshotError as failure:
            if failure.reason not in _UNSOUND:
                raise
        if before and before.created > sent.manifest.created and self._sound_descriptor(before.id):
            return None
        self.write(name, _Pointer(sent.descriptor.id, sent.manifest.created))
        return before.id if before else None

    def _sound_descriptor(self, snapshot_id: str) -> Artifact | None:
        try:
            return self.descriptor(snapshot_id)
        except SnapshotError as failure:
            if failure.reason not in _UNSOUND:
                raise
        return None


def _is_same_workload(old: Manifest, new: Manifest) -> bool:
    """Two that differ in a ConfigMap share a hint, and both are wanted."""
    return not new.is_on_demand and refs.of(old)[:1] == refs.of(new)[:1]
