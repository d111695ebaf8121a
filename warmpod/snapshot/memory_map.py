"""The records that say where a snapshot's memory is stored and where it goes.

Both files are read and written as streams: for a terabyte they hold millions of records.
"""

import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import msgspec
import xxhash

# The most that one step reads or writes.
MAX_STEP = 2 << 20
_LENGTH = struct.Struct("<I")
_CHUNK = struct.Struct("<qqIII")

# An address and a length.
Range = tuple[int, int]


class Block(msgspec.Struct, array_like=True, gc=False):
    """One read from a pack, and one write to a process."""

    pack: int
    offset: int
    stored: int
    # More than `stored` if it is a Zstandard frame.
    size: int
    # Of the stored bytes.
    checksum: int
    ranges: list[Range]


class Batch(msgspec.Struct, array_like=True, gc=False):
    """What one thread loads at a time."""

    # 0 for what is shared or not of a CUDA process. Then one for each of those, children first.
    stage: int
    # As the container's own PID namespace numbers it.
    pid: int
    # For shared memory, how that process holds it: "fd/NUMBER", or "at/ADDRESS" for a mapping.
    # Ranges are then offsets in it, and not addresses.
    shared: str
    # Aligned blocks that the source pod had whole, which can be huge pages at no cost in memory.
    # In a CUDA process they include blocks of zeros, so a batch may have no steps.
    huge: list[Range]
    steps: list[Block]


class Head(msgspec.Struct, array_like=True):
    """The start of a Batch, which is quicker to decode."""

    stage: int
    pid: int
    shared: str
    huge: list[Range]


class Chunk(NamedTuple):
    """A piece of a pack that a later snapshot may use in place of a copy of its own."""

    digest: int
    pack: int
    offset: int
    stored: int
    size: int


def checksum(data: bytes | memoryview) -> int:
    """The checksum is signed, as SQLite's integers are."""
    return xxhash.xxh3_64_intdigest(data) - (1 << 63)


def write_batch(file: BinaryIO, batch: Batch) -> None:
    data = msgspec.msgpack.encode(batch)
    file.write(_LENGTH.pack(len(data)) + data)


def batches(path: str, is_wanted: Callable[[Head], bool] = lambda _: True) -> Iterator[Batch]:
    decoder, skimmer = msgspec.msgpack.Decoder(Batch), msgspec.msgpack.Decoder(Head)
    return (decoder.decode(data) for data in _records(path) if is_wanted(skimmer.decode(data)))


def heads(path: str) -> Iterator[Head]:
    return map(msgspec.msgpack.Decoder(Head).decode, _records(path))


def _records(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while head := file.read(_LENGTH.size):
            yield file.read(_LENGTH.unpack(head)[0])


def write_chunks(file: BinaryIO, found: list[Chunk]) -> None:
    file.write(b"".join(_CHUNK.pack(*chunk) for chunk in found))


def chunks(path: str) -> Iterator[Chunk]:
    with open(path, "rb") as file:
        while len(record := file.read(_CHUNK.size)) == _CHUNK.size:
            yield Chunk._make(_CHUNK.unpack(record))
