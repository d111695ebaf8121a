"""The form in which a snapshot is stored outside a node; docs/dev/formats.md describes it.

Its files, end to end in the order of their names, are cut into blobs. A blob is a run of segments,
each encrypted by itself. One authenticated descriptor holds the manifest and the blobs' key.
In a save, each pack and each large file has blobs of its own.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator

import msgspec

from warmpod.api.errors import quoted
from warmpod.api.units import format_size
from warmpod.linux import atomicfile
from warmpod.snapshot import checksums, ondisk
from warmpod.snapshot.manifest import FORMAT, Manifest
from warmpod.snapshot.ondisk import Snapshot
from warmpod.store import incoming
from warmpod.store.local import NAME
from warmpod.transfer import crypto
from warmpod.transfer.backends.interface import Blob
from warmpod.transfer.crypto import EncryptionKey, EncryptionKeys

SEGMENT = incoming.SEGMENT
# A nonce and a tag.
OVERHEAD = crypto.NONCE_BYTES + 16
# ECR takes 500 layers in an image, and S3 takes 5 GB in one request. Only past both are more made.
_WRITTEN_BLOBS, _MAX_BLOBS = 500, 1000
MIN_SPAN, _MAX_SPAN = 64 * SEGMENT, 4096 * SEGMENT
MAX_SIZE = _MAX_BLOBS * _MAX_SPAN
_MAX_TIME = 1 << 33
# Stored descriptors are authenticated under this word.
_PURPOSE = "label"
ID = re.compile(r"[0-9a-f]{12}")
UPLOAD = re.compile(r"[0-9a-f]{16}")
_SHA256 = re.compile(r"[0-9a-f]{64}")


class Descriptor(msgspec.Struct, frozen=True):
    id: str
    # The manifest file, byte for byte.
    manifest: bytes
    # Random, so that two senders of one snapshot never mix their blobs.
    upload: str
    # The snapshot's bytes in each blob but the last.
    span: int
    # Empty if the blobs are not encrypted.
    data_key: bytes
    # The SHA-256 of each blob.
    digests: tuple[str, ...] = ()


class Artifact(msgspec.Struct, frozen=True):
    descriptor: Descriptor
    manifest: Manifest
    size: int
    is_authentic: bool = True

    def __str__(self) -> str:
        return f"snapshot {self.descriptor.id}"

    @property
    def blobs(self) -> list[Blob]:
        descriptor, manifest = self.descriptor, self.manifest
        if manifest.save is None:
            found = list(_cut(descriptor, 0, self.size, lambda number: number))
        else:
            extents = incoming.extents(manifest)
            alone = [name for name in extents if incoming.travels_alone(manifest, name)]
            rest = self.size - sum(manifest.files[name].size for name in alone)
            found = blobs_of_file(descriptor, "", checksums.of_bytes(descriptor.manifest), 0, rest)
            for name in alone:
                found += blobs_of_file(
                    descriptor, name, manifest.files[name].checksum, *extents[name]
                )
        digests = descriptor.digests or [""] * len(found)
        return [msgspec.structs.replace(b, sha256=d) for b, d in zip(found, digests, strict=True)]

    def size_without(self, blobs: list[Blob]) -> int:
        return self.size - sum(blob.end - blob.start for blob in blobs)

    def with_digests(self, digests: list[str]) -> "Artifact":
        descriptor = msgspec.structs.replace(self.descriptor, digests=tuple(digests))
        return msgspec.structs.replace(self, descriptor=descriptor)

    def protected(self, key: EncryptionKey) -> bytes:
        data = msgspec.msgpack.encode(self.descriptor)
        return crypto.protect(key, _PURPOSE, data, encrypt=bool(self.descriptor.data_key))


def blobs_of_file(
    descriptor: Descriptor, name: str, checksum: str, start: int, end: int
) -> list[Blob]:
    """In a save, their numbers follow from the content. A pack's name stands for its content."""
    content = "" if ondisk.is_pack(name) else checksum

    def index(number: int) -> int:
        return int(hashlib.sha256(f"{name} {content} {number}".encode()).hexdigest()[:15], 16)

    cut = _cut(descriptor, start, end, index)
    return [msgspec.structs.replace(blob, is_movable=True) for blob in cut]


def _cut(
    descriptor: Descriptor, start: int, end: int, index: Callable[[int], int]
) -> Iterator[Blob]:
    for number, first in enumerate(range(start, end, descriptor.span)):
        last = min(first + descriptor.span, end)
        added = -(-(last - first) // SEGMENT) * OVERHEAD if descriptor.data_key else 0
        yield Blob(descriptor.upload, index(number), last - first + added, "", first, last)


def new_descriptor(snapshot_id: str, manifest: bytes, encrypt: bool, size: int = 0) -> Descriptor:
    span = max(MIN_SPAN, -(-size // (_WRITTEN_BLOBS * SEGMENT)) * SEGMENT)
    data_key = os.urandom(crypto.KEY_BYTES) if encrypt else b""
    return Descriptor(snapshot_id, manifest, os.urandom(8).hex(), min(span, _MAX_SPAN), data_key)


def of(found: Snapshot, encrypt: bool) -> Artifact:
    assert found.manifest
    size, data = found.manifest.size, atomicfile.read_bytes(found.layout.manifest)
    return Artifact(new_descriptor(found.id, data, encrypt, size), found.manifest, size)


def decode(keys: EncryptionKeys, data: bytes, what: str, manual: bool = False) -> Artifact:
    """Authenticate and validate a descriptor, so that its paths and sizes are safe to use."""
    body, is_authentic = crypto.unprotect(keys, _PURPOSE, data, what, manual)
    return msgspec.structs.replace(validated(body, what), is_authentic=is_authentic)


def validated(body: bytes, what: str) -> Artifact:
    try:
        descriptor = msgspec.msgpack.decode(body, type=Descriptor)
        manifest = atomicfile.decode(descriptor.manifest, Manifest, FORMAT)
    except atomicfile.Newer as error:
        raise crypto.newer(what, error) from None
    except (ValueError, RecursionError):
        raise crypto.damaged(what, "its manifest cannot be read") from None
    if problem := _problem_in_manifest(manifest) or _problem_in_descriptor(descriptor, manifest):
        raise crypto.damaged(what, problem)
    return Artifact(descriptor, manifest, manifest.size)


def _problem_in_manifest(manifest: Manifest) -> str:
    for name, file in manifest.files.items():
        if not ondisk.is_file_name(name) or file.size < 0:
            return f"it lists {quoted(name)}, which cannot be a file of a snapshot"
    if manifest.size > MAX_SIZE:
        return f"it claims more than {format_size(MAX_SIZE)}"
    if not all(NAME.fullmatch(manifest.key.get(name, "")) for name in ("namespace", "container")):
        return "its namespace or container is not a Kubernetes name"
    if manifest.name and not NAME.fullmatch(manifest.name):
        return "its name is not valid"
    times = (manifest.created, manifest.cold_start_seconds, manifest.pause_seconds)
    return "" if all(0 <= time < _MAX_TIME for time in times) else "its times are absurd"


def _problem_in_descriptor(descriptor: Descriptor, manifest: Manifest) -> str:
    unsent = msgspec.structs.replace(descriptor, digests=())
    is_valid = (
        ID.fullmatch(descriptor.id)
        and UPLOAD.fullmatch(descriptor.upload)
        and len(descriptor.data_key) in (0, crypto.KEY_BYTES)
        and 0 < descriptor.span <= _MAX_SPAN
        and descriptor.span % SEGMENT == 0
        and manifest.size
        <= descriptor.span * (len(descriptor.digests) if manifest.save else _MAX_BLOBS)
        and len(descriptor.digests) == len(Artifact(unsent, manifest, manifest.size).blobs)
        and all(map(_SHA256.fullmatch, descriptor.digests))
    )
    return "" if is_valid else "its list of blobs does not fit its manifest"
