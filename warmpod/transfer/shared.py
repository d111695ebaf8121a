"""The cluster's shared store, as records in a Remote.

snapshot-ID           a descriptor
latest-NAME           the newest automatic snapshot of one workload on one kind of host
hint-NAME             the same, by what is known of a pod before its containers exist
named-NAME            the newest that was given a certain name in a namespace
upload-TIME-ID-UPLOAD keeps blobs that may have no descriptor until a day after TIME
lease-SLOT-NAME       see lease.py
ledger-LINEAGE-NUMBER see ledger.py
swept-NAME            when a cluster last looked for snapshots of deleted namespaces
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import TypeVar

import msgspec

from warmpod.api.errors import SnapshotError, WarmpodError, printable, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.kube import facts
from warmpod.kube.api import Api, ApiError
from warmpod.lifecycle import steps
from warmpod.lifecycle.steps import Step
from warmpod.linux import parallel
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Snapshot
from warmpod.transfer import artifact, crypto, ledger, pull, push, refs
from warmpod.transfer.artifact import Artifact, Descriptor
from warmpod.transfer.backends import connect
from warmpod.transfer.backends.interface import THREADS, Remote
from warmpod.transfer.refs import Ref
from warmpod.transfer.resumable import OnProgress

T = TypeVar("T")

_DESCRIPTOR = "snapshot-"
_UPLOAD = re.compile(rf"upload-(\d+)-({artifact.ID.pattern})-({artifact.UPLOAD.pattern})")
_TEMPORARY = re.compile(r"(?:draft|lease|probe)-(\d+)-.*")
_ID_PREFIX = re.compile(r"[0-9a-f]{1,12}")


class _Pointer(msgspec.Struct, frozen=True):
    id: str
    created: float


class SharedStore:
    def __init__(
        self, settings: Settings, remote: Remote | None = None, keys: crypto.EncryptionKeys = ()
    ) -> None:
        self.remote = remote or connect.to_shared(settings)
        self.keys = keys or crypto.require(settings.security.key_file)
        self._settings = settings

    def find(self, ref: Ref) -> Artifact | None:
        """Tries each key, because a record's name depends on the key that wrote it."""
        names = [_name(ref, key) for key in self.keys]
        pointers = parallel.each(self._pointer, names, THREADS)
        newest = max(filter(None, pointers), key=lambda pointer: pointer.created, default=None)
        return self.descriptor(newest.id) if newest else None

    def resolve(self, word: str, namespace: str) -> Artifact | None:
        """Find a snapshot by its name in the namespace, its id, or a prefix of its id."""
        word = word.strip().lower()
        if found := self.find(refs.named(namespace, word)):
            return found
        if artifact.ID.fullmatch(word):
            return self.descriptor(word)
        ids = self.ids(word) if _ID_PREFIX.fullmatch(word) else []
        return self.descriptor(ids[0]) if len(ids) == 1 else None

    def get(self, word: str, namespace: str) -> Artifact:
        if not (found := self.resolve(word, namespace)):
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
        if (found := artifact.decode(self.keys, data, what)).descriptor.id != snapshot_id:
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

    def is_ours(self, manifest: Manifest) -> bool:
        """Clusters may share a store, and another's namespace of the same name is not ours."""
        named = manifest.ties.cluster if manifest.ties else ""
        return not named or named == self.cluster

    @cached_property
    def cluster(self) -> str:
        """Empty on a machine that is in none."""
        api = Api(self._settings)
        try:
            return facts.cluster(api.get) if api.kubeconfig else ""
        except ApiError as error:
            raise WarmpodError(
                f"The node cannot tell which snapshots are its cluster's: {printable(str(error))}",
                "Try again when the API server answers.",
            ) from None

    def fetch(
        self,
        found: Artifact,
        progress: OnProgress,
        manual: bool = False,
        usable: pull.OnUsable | None = None,
    ) -> Snapshot:
        try:
            return pull.run(
                self._settings, self.remote, found, progress, manual=manual, usable=usable
            )
        except SnapshotError as failure:
            if failure.reason is Reason.SNAPSHOT_DAMAGED and not self._is_published(
                found.descriptor.id, found.descriptor.upload
            ):
                detail = f"{found} was removed from {self.remote} during the fetch"
                raise SnapshotError(Reason.NO_SNAPSHOT, detail) from None
            raise

    def publish(self, found: Snapshot, progress: OnProgress) -> Artifact:
        """Upload a snapshot. Blobs that it supersedes stay for a day, for nodes that read them."""
        earlier = _if_valid(self.descriptor, found.id)
        name, protect = _DESCRIPTOR + found.id, partial(Artifact.protected, key=self.keys[0])
        sent = push.run(self._settings, self.remote, name, found, protect, progress, self.mark)
        # The snapshot is published, even if the store cannot delete.
        with suppress(SnapshotError):
            if earlier:
                self._keep_for_readers(earlier)
            self._unmark(sent)
        steps.begin(Step.PUSH_REF)
        replaced = {self._point(ref, sent) for ref in refs.of(sent.manifest)} - {found.id}
        with suppress(SnapshotError):
            for snapshot_id in filter(None, replaced):
                old = _if_valid(self.descriptor, snapshot_id)
                if old and _is_same_workload(old.manifest, sent.manifest):
                    self._keep_for_readers(old)
                    self._unpublish(old)
            self.sweep()
        return sent

    def describe(self, sent: Artifact) -> None:
        """Publish a save, whose blobs have all been sent."""
        steps.begin(Step.PUSH_REF)
        self.remote.write(
            _DESCRIPTOR + sent.descriptor.id, sent.protected(self.keys[0]), sent.blobs
        )
        self._unmark(sent)

    def remove(self, snapshot_id: str) -> None:
        """Remove a snapshot and its blobs at once."""
        found = _if_valid(self.descriptor, snapshot_id)
        if found and (sharer := self._current_save_beside(found)):
            self._unpublish(found)
            own = {blob.index for blob in found.blobs} - {blob.index for blob in sharer.blobs}
            self.remote.drop_blobs(found.descriptor.upload, own)
        elif found:
            # If this is interrupted, the next sweep finishes it.
            self.write(_marker(found.descriptor, 0), None)
            self._unpublish(found)
            self.remote.drop_blobs(found.descriptor.upload)
            self._unmark(found)
        else:
            self.remote.delete(_DESCRIPTOR + snapshot_id)

    def sweep(self, dry_run: bool = False) -> list[str]:
        """Remove day-old temporary records and unused blobs. Returns those blobs' snapshot ids."""
        long_ago, names = time.time() - push.ABANDONED_AFTER, self.remote.names("")
        markers = list(filter(None, map(_UPLOAD.fullmatch, names)))
        recent = {marker[3] for marker in markers if int(marker[1]) >= long_ago}
        expired = [m[0] for m in map(_TEMPORARY.fullmatch, names) if m and int(m[1]) < long_ago]
        unused = {}
        for marker in markers:
            # The descriptor may need a key that this node does not have yet.
            with suppress(SnapshotError):
                if int(marker[1]) < long_ago:
                    if marker[3] not in recent and not self._is_published(marker[2], marker[3]):
                        unused[marker[3]] = marker[2]
                    expired.append(marker[0])
        if not dry_run:
            for upload in unused:
                self.remote.drop_blobs(upload)
            for name in expired:
                self.remote.delete(name)
        return list(unused.values())

    def write(self, name: str, record: object) -> None:
        self.remote.write(name, self.protected(name, record))

    def protected(self, name: str, record: object) -> bytes:
        data = msgspec.json.encode(record)
        return crypto.protect(self.keys[0], name, data, self._settings.security.encrypt)

    def read(self, name: str) -> bytes | None:
        if (data := self.remote.read(name)) is None:
            return None
        return crypto.unprotect(self.keys, name, data, f"record {name} in {self.remote}")[0]

    def _current_save_beside(self, found: Artifact) -> Artifact | None:
        """The save that its lineage now goes on from, if that is another which shares its blobs."""
        save = found.manifest.save
        entry = ledger.latest(self, save.lineage) if save else None
        if entry is None or entry.save in ("", found.descriptor.id):
            return None
        other = self.descriptor(entry.save)
        return other if other and other.descriptor.upload == found.descriptor.upload else None

    def _is_published(self, snapshot_id: str, upload: str) -> bool:
        found = self.descriptor(snapshot_id)
        return found is not None and found.descriptor.upload == upload

    def mark(self, descriptor: Descriptor) -> None:
        """Before an upload, so that a sweep finds its blobs if it never ends."""
        self.write(_marker(descriptor, time.time()), None)

    def _keep_for_readers(self, found: Artifact) -> None:
        """A registry keeps only blobs that a record lists, and refuses a list with one missing."""
        name = _marker(found.descriptor, time.time())
        try:
            self.remote.write(name, self.protected(name, None), found.blobs)
        except SnapshotError:
            self.mark(found.descriptor)

    def _unmark(self, found: Artifact) -> None:
        for name in self.remote.names("upload-"):
            if name.endswith(found.descriptor.upload):
                self.remote.delete(name)

    def _unpublish(self, found: Artifact) -> None:
        self.remote.delete(_DESCRIPTOR + found.descriptor.id)
        for name in (_name(ref, key) for ref in refs.of(found.manifest) for key in self.keys):
            with suppress(SnapshotError):
                if (pointer := self._pointer(name)) and pointer.id == found.descriptor.id:
                    self.remote.delete(name)

    def _pointer(self, name: str) -> _Pointer | None:
        data = self.read(name)
        return None if data is None else msgspec.json.decode(data, type=_Pointer)

    def _point(self, ref: Ref, sent: Artifact) -> str | None:
        """Point the ref at `sent`, unless it names a newer snapshot. Returns the id replaced."""
        before = _if_valid(self._pointer, name := _name(ref, self.keys[0]))
        is_newer = before and before.created > sent.manifest.created
        if before and is_newer and _if_valid(self.descriptor, before.id):
            return None
        self.write(name, _Pointer(sent.descriptor.id, sent.manifest.created))
        return before.id if before else None


def _name(ref: Ref, key: crypto.EncryptionKey) -> str:
    return f"{ref.kind}-{key.keyed_hash(ref.digest)}"


def _marker(descriptor: Descriptor, when: float) -> str:
    return f"upload-{when:.0f}-{descriptor.id}-{descriptor.upload}"


def _if_valid(read: Callable[[str], T], name: str) -> T | None:
    """None for a record that is damaged or not authentic."""
    try:
        return read(name)
    except SnapshotError as failure:
        if failure.reason not in (Reason.SNAPSHOT_DAMAGED, Reason.SNAPSHOT_UNTRUSTED):
            raise
    return None


def _is_same_workload(old: Manifest, new: Manifest) -> bool:
    """Two snapshots that differ in a ConfigMap share a hint, and both are kept."""
    return not new.is_on_demand and refs.of(old)[:1] == refs.of(new)[:1]
