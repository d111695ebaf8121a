"""A dump's pages, and ranges of them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.linux import syscalls
from warmpod.linux.syscalls import closing

# The most that a pipe holds without a privilege. Stripe N of an image is in its file N % files.
STRIPE = 1 << 20
_PUNCH_HOLE = 0x1 | 0x2
_WORTH_A_HOLE = 256 << 10


class Area(NamedTuple):
    """Addresses in a process, or offsets in an object of shared memory."""

    start: int
    end: int


class ImageSpan(NamedTuple):
    """Pages that follow each other both in the image and in one area."""

    area: Area
    address: int
    size: int
    offset: int


class PageImage(NamedTuple):
    """The pages of a process, or of an object in shared memory. See memory_map.Batch."""

    stage: int
    pid: int
    shared: str
    pagemap: str
    areas: list[Area]


class Pages:
    """One image's pages, by their offset in it."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def read(self, into: memoryview, offset: int) -> None:
        for path, at, part in self._parts(offset, len(into)):
            with closing(os.open(path, os.O_RDONLY)) as fd:
                if os.preadv(fd, [into[part]], at) != part.stop - part.start:
                    raise EOFError(f"{path} is cut short")

    def discard(self, offset: int, size: int) -> None:
        """Punch a hole, so that the disk never holds the memory twice."""
        if size < _WORTH_A_HOLE:
            return
        for path, at, part in self._parts(offset, size):
            with suppress(OSError), closing(os.open(path, os.O_WRONLY)) as fd:
                syscalls.fallocate(fd, _PUNCH_HOLE, at, part.stop - part.start)

    def _parts(self, offset: int, size: int) -> Iterator[tuple[str, int, slice]]:
        done = 0
        while done < size:
            stripe, within = divmod(offset + done, STRIPE)
            row, file = divmod(stripe, len(self.paths))
            length = min(size - done, STRIPE - within)
            yield self.paths[file], row * STRIPE + within, slice(done, done + length)
            done += length


def joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def without(ranges: list[tuple[int, int]], holes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    left, pending = [], sorted(holes, reverse=True)
    for start, end in ranges:
        while pending and pending[-1][0] < end:
            first, last = pending[-1]
            if first > start:
                left.append((start, first))
            start = max(start, last)
            if last > end:
                break
            pending.pop()
        if start < end:
            left.append((start, end))
    return left
