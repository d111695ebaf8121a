"""Turn a snapshot's files into blobs and back, a segment at a time."""

import bisect
import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from warmpod.linux import syscalls
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Layout
from warmpod.store import incoming
from warmpod.transfer import crypto
from warmpod.transfer.artifact import OVERHEAD, SEGMENT, Artifact, Descriptor
from warmpod.transfer.backends.interface import Blob, Readable, read_up_to
from warmpod.transfer.crypto import NONCE_BYTES
from warmpod.transfer.pieces import Piece

Advance = Callable[[int], None]


class BlobFiles:
    """A snapshot's files as one run of bytes."""

    def __init__(self, layout: Layout, extents: dict[str, tuple[int, int]]) -> None:
        self._paths = [os.path.join(layout.path, name) for name in extents]
        self._starts = [start for start, _ in extents.values()]
        self._sizes = [end - start for start, end in extents.values()]

    @classmethod
    def of(cls, layout: Layout, manifest: Manifest) -> "BlobFiles":
        return cls(layout, incoming.extents(manifest))

    def allocate(self) -> None:
        """Reserve the disk space now, so that two fetches cannot count on the same space."""
        for path, size in zip(self._paths, self._sizes, strict=True):
            with syscalls.closing(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
                # Where this fails for want of room, the writes do too.
                with suppress(OSError):
                    syscalls.fallocate(fd, 0, 0, size)
                os.ftruncate(fd, size)

    def read(self, offset: int, size: int) -> bytes:
        parts = self._parts(offset, size, os.O_RDONLY)
        return b"".join(os.pread(fd, length, start) for fd, start, length in parts)

    def write(self, offset: int, data: memoryview) -> None:
        for fd, start, length in self._parts(offset, len(data), os.O_WRONLY):
            done = 0
            while done < length:
                done += os.pwrite(fd, data[done:length], start + done)
            data = data[length:]

    def _parts(self, offset: int, size: int, flags: int) -> Iterator[tuple[int, int, int]]:
        end = offset + size
        while offset < end:
            index = bisect.bisect_right(self._starts, offset) - 1
            length = min(end, self._starts[index] + self._sizes[index]) - offset
            with syscalls.closing(os.open(self._paths[index], flags)) as fd:
                yield fd, offset - self._starts[index], length
            offset += length


class BlobReader:
    """Produces one blob's bytes from the snapshot's files, as they are read."""

    def __init__(
        self, files: BlobFiles, descriptor: Descriptor, blob: Blob, advance: Advance
    ) -> None:
        self._files, self._blob, self._advance = files, blob, advance
        self._segments = range(blob.start, blob.end, SEGMENT)
        self._cipher, self._counted = _cipher(descriptor), 0
        self.rewind()

    def rewind(self) -> None:
        self._advance(-self._counted)
        self._next, self._counted, self._position = 0, 0, 0
        self._current, self._digest = b"", hashlib.sha256()

    def read(self, size: int = -1, /) -> bytes:
        if self._position == len(self._current) and self._next < len(self._segments):
            self._current, self._position = self._encode(self._segments[self._next]), 0
            self._next += 1
        part = self._current[self._position : self._position + size if size >= 0 else None]
        self._position += len(part)
        return part

    def sha256(self) -> str:
        return self._digest.hexdigest()

    def _encode(self, offset: int) -> bytes:
        size = min(SEGMENT, self._blob.end - offset)
        data = self._files.read(offset, size)
        if self._cipher:
            # Random, so that sending a segment again is safe even if its file has changed.
            nonce = os.urandom(NONCE_BYTES)
            data = nonce + self._cipher.encrypt(nonce, data, _aad(self._blob, offset))
        self._digest.update(data)
        self._counted += size
        self._advance(size)
        return data


def receive(
    files: BlobFiles, artifact: Artifact, piece: Piece, stream: Readable, advance: Advance
) -> None:
    cipher, blob = _cipher(artifact.descriptor), piece.blob
    digest, plain = hashlib.sha256(), memoryview(bytearray(SEGMENT))
    altered = crypto.damaged(str(artifact), f"blob {blob.index} was altered")
    for offset in range(piece.start, piece.end, SEGMENT):
        size = min(SEGMENT, piece.end - offset)
        stored = size + (OVERHEAD if cipher else 0)
        if len(data := memoryview(read_up_to(stream, stored))) < stored:
            raise crypto.damaged(str(artifact), f"blob {blob.index} is missing or cut short")
        if cipher:
            try:
                nonce, body = data[:NONCE_BYTES], data[NONCE_BYTES:]
                cipher.decrypt_into(nonce, body, _aad(blob, offset), plain[:size])
            except InvalidTag:
                raise altered from None
            files.write(offset, plain[:size])
        else:
            digest.update(data)
            files.write(offset, data)
        advance(size)
    if stream.read(1) or (not cipher and digest.hexdigest() != blob.sha256):
        raise altered


def _cipher(descriptor: Descriptor) -> AESGCM | None:
    return AESGCM(key) if (key := descriptor.data_key) else None


def _aad(blob: Blob, offset: int) -> bytes:
    """A segment's offset is authenticated with it, so that segments cannot be reordered."""
    if blob.is_movable:
        return struct.pack(">QQ", blob.index, offset - blob.start)
    return offset.to_bytes(8, "big")
