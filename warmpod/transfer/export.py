"""A snapshot as one tar file, with the entries by which checkpointctl knows a checkpoint.

An import reads the descriptor and the blobs in place, and extracts nothing by its entry name.
"""

import datetime
import io
import itertools
import os
import re
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import msgspec

from warmpod.api.errors import SnapshotError, WarmpodError, printable, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Floor
from warmpod.linux import atomicfile
from warmpod.snapshot import ondisk
from warmpod.snapshot.ondisk import Snapshot
from warmpod.store import local
from warmpod.transfer import artifact, blobs, crypto, push
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.backends.interface import MAX_RECORD, Blob, FileRange, Readable, read_up_to
from warmpod.transfer.crypto import EncryptionKey, EncryptionKeys
from warmpod.transfer.resumable import OnProgress

MAX_ENTRIES = 100_000
_DESCRIPTOR = "warmpod/label.json"
_PLAIN_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MAX_HEADER = 1 << 16
# The first entry's name, and the snapshot's id in it. Either may be cut short.
_OWN_START = re.compile(rb'(\./)?config\.dump\0(.{500}\{"id":"[0-9a-f]{12}"|.{0,520}$)', re.DOTALL)
_OTHER_STARTS = {
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh": "compressed with bzip2",
    b"PK\3\4": "a zip file",
}
_OTHER_ARCHIVES = {
    ("config.dump", "spec.dump", "checkpoint"): "a checkpoint from the kubelet's API or a runtime",
    ("oci-layout", "index.json", "manifest.json", "blobs"): "a container image or ctr checkpoint",
}


def write(
    found: Snapshot, path: str, key: EncryptionKey, encrypt: bool, progress: OnProgress
) -> Artifact:
    """The file appears whole or not at all."""
    with push.checked(found):
        packed = artifact.of(found, encrypt)
        local.require_room(os.path.dirname(path) or ".", packed.size, Floor())
        with (
            atomicfile.writing(path, durable=True) as file,
            tarfile.TarFile(fileobj=file, mode="w", copybufsize=artifact.SEGMENT) as tar,
        ):
            _describe(tar, found, packed)
            packed = packed.with_digests(_add_blobs(tar, found, packed, progress))
            _add(tar, _DESCRIPTOR, packed.protected(key))
    return packed


def _describe(tar: tarfile.TarFile, found: Snapshot, packed: Artifact) -> None:
    """Add checkpointctl's entries. They are not encrypted, so they hold no variable or argument."""
    manifest = packed.manifest
    when = datetime.datetime.fromtimestamp(manifest.created, datetime.timezone.utc).isoformat()
    images = dict.fromkeys(("rootfsImage", "rootfsImageName"), manifest.image)
    times = dict.fromkeys(("createdTime", "checkpointedTime"), when)
    config = {"id": found.id, "name": manifest.container, "runtime": "io.containerd.runc.v2"}
    annotations = {
        "io.kubernetes.cri.container-name": manifest.container,
        "io.kubernetes.cri.sandbox-name": manifest.donor,
        "io.kubernetes.cri.sandbox-namespace": manifest.namespace,
    }
    documents: dict[str, Any] = {
        "config.dump": config | images | times,
        "spec.dump": {"ociVersion": "1.1.0", "annotations": annotations},
        "status.dump": {"CreatedAt": int(manifest.created * 1e9)},
    }
    for name, document in documents.items():
        _add(tar, name, msgspec.json.encode(document))
    folder = _entry(os.path.basename(found.layout.images), 0)
    folder.type, folder.mode = tarfile.DIRTYPE, 0o700
    tar.addfile(folder)
    if not packed.descriptor.data_key:
        for name in filter(ondisk.is_description, manifest.files):
            with open(os.path.join(found.layout.path, name), "rb") as file:
                tar.addfile(_entry(name, manifest.files[name].size), file)


def _add_blobs(
    tar: tarfile.TarFile, found: Snapshot, packed: Artifact, progress: OnProgress
) -> list[str]:
    files, done, digests = blobs.BlobFiles.of(found.layout, packed.manifest), 0, []

    def advance(size: int) -> None:
        nonlocal done
        progress(done := done + size, packed.size)

    for blob in packed.blobs:
        content = blobs.BlobReader(files, packed.descriptor, blob, advance)
        tar.addfile(_entry(_name(blob), blob.size), _FullReads(content))
        digests.append(content.sha256())
    return digests


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    tar.addfile(_entry(name, len(data)), io.BytesIO(data))


def _entry(name: str, size: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = size, 0o600
    return entry


def _name(blob: Blob) -> str:
    return f"warmpod/blob-{blob.index}"


class _FullReads:
    """tarfile treats a short read as the end of the file."""

    def __init__(self, content: Readable) -> None:
        self._content = content

    def read(self, size: int = artifact.SEGMENT, /) -> bytes:
        return read_up_to(self._content, size)


class _BoundedFile(io.FileIO):
    """tarfile reads an extended header into memory, whatever size it claims."""

    budget = 3 * tarfile.BLOCKSIZE * MAX_ENTRIES

    def read(self, size: int | None = -1, /) -> bytes:
        self.budget -= size or 0
        if size is None or not 0 <= size <= _MAX_HEADER or self.budget < 0:
            raise tarfile.ReadError("a header is absurdly large")
        return super().read(size)


class Archive:
    def __init__(self, file: BinaryIO, what: str) -> None:
        self._fd, self._what = file.fileno(), what
        self._entries: dict[str, tarfile.TarInfo] = {}
        length, listed, problem = os.fstat(self._fd).st_size, [], ""
        try:
            for entry in itertools.islice(tarfile.TarFile(fileobj=file), MAX_ENTRIES + 1):
                listed.append(entry)
                if not 0 <= entry.size <= length:
                    raise tarfile.ReadError(f"it ends inside {quoted(entry.name)}")
        except (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError) as error:
            problem = f"it is not a whole, plain tar file ({printable(str(error))})"
        head = os.pread(self._fd, 2 * tarfile.BLOCKSIZE, 0)
        names = {entry.name.removeprefix("./") for entry in listed}
        if kind := _other_kind(head, names, is_whole=not problem):
            detail = f"{what} is {kind}. Only a file from `warmpod export` can be imported"
            raise SnapshotError(Reason.SNAPSHOT_UNUSABLE, detail)
        if len(listed) > MAX_ENTRIES:
            raise self._refused(f"it has more than {MAX_ENTRIES} entries")
        for entry in listed:
            self._take(entry, length)
        if problem:
            raise self._refused(problem)

    def artifact(self, keys: EncryptionKeys) -> Artifact:
        if (data := self.read(_DESCRIPTOR)) is None:
            raise self._refused("it is cut short, or was not made by `warmpod export`")
        found = artifact.decode(keys, data, self._what, manual=True)
        for blob in found.blobs:
            if _name(blob) not in self._entries or self._entries[_name(blob)].size != blob.size:
                raise self._refused(f"{_name(blob)} is missing or has the wrong size")
        return found

    def read(self, name: str) -> bytes | None:
        if (entry := self._entries.get(name)) is None:
            return None
        if entry.size > MAX_RECORD:
            raise self._refused(f"{name} is larger than {MAX_RECORD >> 20} MiB")
        return read_up_to(FileRange(self._fd, entry.offset_data, entry.size), entry.size)

    @contextmanager
    def open_blob(self, blob: Blob) -> Iterator[Readable]:
        yield FileRange(self._fd, self._entries[_name(blob)].offset_data, blob.size)

    def _take(self, entry: tarfile.TarInfo, length: int) -> None:
        name, shown = entry.name.removeprefix("./"), quoted(entry.name)
        if not _PLAIN_NAME.fullmatch(name) and not (entry.isdir() and name == "."):
            raise self._refused(f"{shown} is not a plain name inside it")
        if entry.issparse() or not (entry.isreg() or entry.isdir()):
            raise self._refused(f"{shown} is a link, a device or another special file")
        if not 0 <= entry.size <= length - entry.offset_data:
            raise self._refused(f"it ends inside {shown}")
        if name in self._entries:
            raise self._refused(f"{shown} is in it twice")
        self._entries[name] = entry

    def _refused(self, why: str) -> SnapshotError:
        return crypto.damaged(self._what, why)


def _other_kind(head: bytes, names: set[str], is_whole: bool) -> str:
    """What the file is, if it is clearly no export. Only an export can be a damaged one."""
    if _OWN_START.match(head) or any(name.startswith("warmpod/") for name in names):
        return ""
    kinds = [kind for start, kind in _OTHER_STARTS.items() if head.startswith(start)]
    kinds += [kind for telling, kind in _OTHER_ARCHIVES.items() if names & set(telling)]
    kinds += ["empty"] * (not head) + ["some other tar file"] * is_whole
    return kinds[0] if kinds else "" if b"ustar" in head[:265] else "not a tar file"


@contextmanager
def opened(path: str) -> Iterator[Archive]:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise WarmpodError(f"{quoted(path)} is not a file", "Give one that `warmpod export` wrote.")
    with _BoundedFile(path) as file:
        yield Archive(file, quoted(path))
