"""Checksums that keep up with the page cache. They find damage; they do not authenticate."""

import os

import xxhash

# A file is summed in chunks so that several threads can share a large one.
CHUNK = 64 << 20
_BLOCK = 256 << 10


def of_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def of_chunk(fd: int, offset: int) -> bytes:
    digest = xxhash.xxh3_128()
    block = memoryview(bytearray(_BLOCK))
    end = offset + CHUNK
    while offset < end and (count := os.preadv(fd, [block[: end - offset]], offset)):
        digest.update(block[:count])
        offset += count
    return digest.digest()


def offsets(size: int) -> range:
    return range(0, size, CHUNK)


def combine(chunks: list[bytes]) -> str:
    return of_bytes(b"".join(chunks))


def of_file(fd: int) -> str:
    return combine([of_chunk(fd, offset) for offset in offsets(os.fstat(fd).st_size)])
