"""What every shared store can do. It holds small records by name, and large blobs.

A record is seen whole or not at all. Any failure is a SnapshotError with STORE_UNAVAILABLE. Nothing
that a store returns is trusted.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, runtime_checkable

import msgspec

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason

MAX_RECORD = 32 << 20
# Seconds of silence after which one request is given up. A pod never waits for this.
SILENCE = 30
THREADS = 8
# An object store gives one connection about 100 MB/s.
FETCH_THREADS = 32


class Blob(msgspec.Struct, frozen=True):
    upload: str
    index: int
    size: int
    # Empty until it has been sent.
    sha256: str = ""
    # The part of the snapshot's bytes that it holds.
    start: int = 0
    end: int = 0
    # Whether it may be at another place in a later save.
    is_movable: bool = False


class Readable(Protocol):
    def read(self, size: int, /) -> bytes:
        """May return less, and returns nothing at the end."""


class Content(Protocol):
    """A blob's bytes, made while they are read."""

    def read(self, size: int = -1, /) -> bytes: ...

    def rewind(self) -> None: ...

    def sha256(self) -> str:
        """Valid once the whole blob has been read."""


class BlobSource(Protocol):
    def read(self, name: str) -> bytes | None: ...

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]:
        """A missing blob reads as empty."""


@runtime_checkable
class RangeSource(Protocol):
    def open_range(self, blob: Blob, offset: int, size: int) -> AbstractContextManager[Readable]:
        """What is missing reads as empty."""


class Remote(BlobSource, Protocol):
    def write(self, name: str, data: bytes, blobs: Sequence[Blob] = ()) -> None:
        """`blobs` are those that the record refers to."""

    def create(self, name: str, data: bytes) -> bool:
        """Write a record unless it exists. Of concurrent callers, one gets True."""

    def names(self, prefix: str) -> list[str]: ...

    def delete(self, name: str) -> None: ...

    def put_blob(self, blob: Blob, content: Content) -> None: ...

    def has_blob(self, blob: Blob) -> bool: ...

    def drop_blobs(self, upload: str, only: Collection[int] | None = None) -> None: ...


def unavailable(store: object, what: str) -> SnapshotError:
    detail = f"{printable(str(store))}: {printable(what, 300)}"
    return SnapshotError(Reason.STORE_UNAVAILABLE, detail)


@contextmanager
def failing_as(store: object, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        cause: BaseException = error
        # The HTTP libraries wrap a plain "Connection refused" in layers of their own.
        while inner := cause.__cause__ or cause.__context__:
            cause = inner
        said = cause.strerror if isinstance(cause, OSError) else None
        raise unavailable(store, said or str(error) or type(error).__name__) from None


class StoreStream:
    """Reports a stream's read errors as the store's, to tell them from local disk errors."""

    def __init__(self, stream: Readable, store: object, *errors: type[Exception]) -> None:
        self._stream, self._store, self._errors = stream, store, errors

    def read(self, size: int, /) -> bytes:
        with failing_as(self._store, *self._errors):
            return self._stream.read(size)


class FileRange:
    def __init__(self, fd: int, offset: int, size: int) -> None:
        self._fd, self._offset, self._left = fd, offset, size

    def read(self, size: int, /) -> bytes:
        data = os.pread(self._fd, min(size, self._left), self._offset)
        self._offset, self._left = self._offset + len(data), self._left - len(data)
        return data


def read_up_to(stream: Readable, size: int) -> bytes:
    parts = []
    while size and (part := stream.read(size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def read_record(stream: Readable, store: object) -> bytes:
    parts, size = [], 0
    while part := stream.read(1 << 20):
        if (size := size + len(part)) > MAX_RECORD:
            raise unavailable(store, f"it sent a record of more than {MAX_RECORD >> 20} MiB")
        parts.append(part)
    return b"".join(parts)
