"""Cut memory into the pieces that become one batch and one pack, and leave out its zero pages."""

import mmap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warmpod.shim.memory.spans import ImageSpan, PageImage, Pages
from warmpod.snapshot.memory_map import Range

SIZE = 32 << 20
_PAGE = mmap.PAGESIZE
_ZEROS = bytes(_PAGE)


class Segment(NamedTuple):
    source: PageImage
    pages: Pages
    spans: list[ImageSpan]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


def of(source: PageImage, spans: Iterable[tuple[Pages, ImageSpan]]) -> Iterator[Segment]:
    """Group the spans into segments. No segment ends inside a block that could be a huge page."""
    current, size = None, 0
    for pages, span in _joined(spans):
        if current and size + span.size > SIZE:
            yield current
            current = None
        if current is None:
            current, size = Segment(source, pages, []), 0
        current.spans.append(span)
        size += span.size
    if current:
        yield current


def _joined(spans: Iterable[tuple[Pages, ImageSpan]]) -> Iterator[tuple[Pages, ImageSpan]]:
    """Join adjacent spans, and cut them at each multiple of SIZE."""
    held: tuple[Pages, ImageSpan] | None = None
    for pages, (area, address, size, offset) in spans:
        while size:
            length = min(size, SIZE - address % SIZE)
            last = held[1] if held else None
            if last and address % SIZE and (last.area, last.address + last.size) == (area, address):
                held = pages, last._replace(size=last.size + length)
            else:
                if held:
                    yield held
                held = pages, ImageSpan(area, address, length, offset)
            address, size, offset = address + length, size - length, offset + length
    if held:
        yield held


def read(segment: Segment, buffer: memoryview, huge: int) -> tuple[list[Range], list[Range]]:
    """Put the pages that are not zero at the start of the buffer.

    Returns where those go, and the blocks of `huge` bytes without a hole that are mostly not zero.
    In a CUDA process zero blocks count too: the driver would fault their pages in one by one.
    """
    blocks: list[Range] = []
    ranges, filled = [], 0
    for span in segment.spans:
        data = buffer[filled : filled + span.size]
        segment.pages.read(data, span.offset)
        segment.pages.discard(span.offset, span.size)
        runs = list(_not_zero(data))
        for start, end in runs:
            if start or len(runs) > 1:
                buffer[filled : filled + end - start] = data[start:end]
            filled += end - start
            ranges.append((span.address + start, end - start))
        wanted = [(0, span.size)] if segment.source.stage else runs
        blocks += _dense_blocks(span, wanted, huge) if huge else []
    return ranges, blocks


def _dense_blocks(span: ImageSpan, runs: list[tuple[int, int]], huge: int) -> Iterator[Range]:
    for first in range(-span.address % huge, span.size - huge + 1, huge):
        held = sum(max(0, min(end, first + huge) - max(start, first)) for start, end in runs)
        if 2 * held > huge:
            yield span.address + first, huge


def _not_zero(data: memoryview) -> Iterator[tuple[int, int]]:
    start = 0
    for index, word in enumerate(data.cast("Q")[:: _PAGE // 8].tolist()):
        at = index * _PAGE
        if not word and bytes(data[at : at + _PAGE]) == _ZEROS:
            if at > start:
                yield start, at
            start = at + _PAGE
    if start < len(data):
        yield start, len(data)
