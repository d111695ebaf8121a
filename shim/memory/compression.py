"""The one adapter for Zstandard, and the rule for when compression makes a restore faster."""

import os
import time

import zstandard

from warmpod.linux import page_cache, parallel
from warmpod.linux.syscalls import closing
from warmpod.snapshot import memory_map

# Bytes a second that one core decompresses. Weights are near the low end of what Zstandard does.
_DECOMPRESSION_RATE = 800e6
# A snapshot in the page cache can only lose by compression, so the gain must be a clear one.
_MUST_SAVE = 0.25
_PROBE_THREADS = 4
_PROBE_BLOCKS = 16


def worthwhile_ratio(read_rate: float, cores: int) -> float:
    """The share of its size that a chunk must shrink to. At 0 or below, none is worth it."""
    return 1 - _MUST_SAVE - read_rate / (_DECOMPRESSION_RATE * min(cores, 32))


def read_rate(path: str) -> float:
    """Bytes a second from the storage under this file."""
    block = memory_map.MAX_STEP
    offsets = range(0, min(os.path.getsize(path) // block, _PROBE_BLOCKS) * block, block)
    with closing(os.open(path, os.O_RDONLY)) as fd:
        if not offsets or not page_cache.bypass(fd):
            return float("inf")
        buffer, times = page_cache.aligned_buffer(block), []
        # The first round also writes those blocks to the disk.
        for _ in range(3):
            started = time.perf_counter()
            parallel.each(lambda at: os.preadv(fd, [buffer], at), offsets, _PROBE_THREADS)
            times.append(time.perf_counter() - started)
    return len(offsets) * block / min(times)


class Compressor:
    def __init__(self, ratio: float) -> None:
        self._ratio, self._zstd = ratio, zstandard.ZstdCompressor(level=1)

    def __call__(self, data: memoryview) -> bytes | memoryview:
        if self._ratio > 0 and len(frame := self._zstd.compress(data)) < self._ratio * len(data):
            return frame
        return data


class Decompressor:
    """A result is valid only until the next call."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor()
        self._buffer = page_cache.aligned_buffer(memory_map.MAX_STEP)

    def __call__(self, frame: bytes | memoryview, size: int) -> memoryview:
        try:
            count = self._zstd.stream_reader(frame).readinto(self._buffer[:size])
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
        if count != size:
            raise ValueError(f"a frame holds {count} bytes, not {size}")
        return self._buffer[:size]
