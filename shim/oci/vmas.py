"""Rewrite a dump's mappings, so that CRIU restores them in no more memory than they took."""

import bisect
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

from warmpod.shim.oci.images import Image, pb
from warmpod.shim.survey.mappings import Inherited

_ANON_PRIVATE = 1 << 9
_MAP_GROWSDOWN, _MAP_NORESERVE, _MAP_HUGETLB = 0x100, 0x4000, 0x40000
_LARGEST_COUNTED = 4 << 30


def rewrite(folder: str, pids: Sequence[int], inherited: Sequence[Inherited]) -> None:
    edges = sorted({edge for area in inherited for edge in (area.start, area.end)})
    for pid in pids:
        try:
            image = Image(path := f"{folder}/mm-{pid}.img", pb.mm_entry)
        except FileNotFoundError:
            # A zombie has no memory.
            continue
        (memory,), own = image.entries, [area for area in inherited if area.pid == pid]
        before = memory.SerializeToString()
        pieces = [piece for vma in memory.vmas for piece in _pieces(vma, own, edges)]
        memory.ClearField("vmas")
        memory.vmas.extend(pieces)
        if memory.SerializeToString() != before:
            image.write(path)


def _pieces(vma: Any, inherited: list[Inherited], edges: list[int]) -> Iterator[Any]:
    is_plain = vma.status & _ANON_PRIVATE and not vma.flags & (_MAP_GROWSDOWN | _MAP_HUGETLB)
    cuts = []
    # CRIU shares a child's pages with its parent only in mappings with the very same bounds.
    if is_plain and any(area.start < vma.end and vma.start < area.end for area in inherited):
        cuts = edges[bisect.bisect_right(edges, vma.start) : bisect.bisect_left(edges, vma.end)]
    for start, end in zip((vma.start, *cuts), (*cuts, vma.end), strict=True):
        piece = type(vma)()
        piece.CopyFrom(vma)
        piece.start, piece.end = start, end
        # CRIU maps a reservation writable and whole, which the kernel refuses beyond its RAM.
        if vma.flags & mmap.MAP_PRIVATE and vma.end - vma.start > _LARGEST_COUNTED:
            piece.flags |= 0 if vma.flags & _MAP_HUGETLB else _MAP_NORESERVE
        yield piece
