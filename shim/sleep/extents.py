"""Where each dropped page of a process is stored. It follows the process's own unmaps and moves."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warmpod.snapshot.memory_map import Block


class Extent(NamedTuple):
    start: int
    end: int
    block: Block
    # Of `start`, among the block's bytes.
    offset: int

    def clipped(self, start: int, end: int) -> "Extent":
        first = max(start, self.start)
        return Extent(first, min(end, self.end), self.block, self.offset + first - self.start)


class Extents:
    def __init__(self, extents: Iterable[Extent] = ()) -> None:
        # In order, and none overlaps another.
        self._extents = list(extents)
        # After each move, the kernel also reports its old range as unmapped.
        self._vacated: list[tuple[int, int]] = []

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def add(self, extent: Extent) -> None:
        self.remove(extent.start, extent.end)
        bisect.insort(self._extents, extent, key=lambda each: each.start)

    def within(self, start: int, end: int) -> list[Extent]:
        return [each.clipped(start, end) for each in self._extents[self._touching(start, end)]]

    def remove(self, start: int, end: int) -> None:
        touching = self._touching(start, end)
        rest = []
        for each in self._extents[touching]:
            if each.start < start:
                rest.append(each.clipped(each.start, start))
            if each.end > end:
                rest.append(each.clipped(end, each.end))
        self._extents[touching] = rest

    def unmap(self, start: int, end: int) -> None:
        """By the time that a move's old range is reported, another thread may have moved there."""
        if (start, end) in self._vacated:
            self._vacated.remove((start, end))
        else:
            self.remove(start, end)

    def move(self, old: int, new: int, size: int) -> None:
        moved = self.within(old, old + size)
        self.remove(old, old + size)
        if self.within(new, new + size):
            # What was there has been unmapped or moved, and that has not been reported yet.
            raise OSError("two threads changed the same mappings, and their order is not known")
        self._vacated.append((old, old + size))
        for each in moved:
            self.add(each._replace(start=each.start + new - old, end=each.end + new - old))

    def _touching(self, start: int, end: int) -> slice:
        if start >= end:
            return slice(0, 0)
        first = bisect.bisect_right(self._extents, start, key=lambda each: each.end)
        return slice(first, bisect.bisect_left(self._extents, end, key=lambda each: each.start))
