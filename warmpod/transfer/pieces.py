"""The pieces in which a snapshot is fetched, in the order in which a restore needs them."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from warmpod.snapshot import ondisk
from warmpod.store import incoming
from warmpod.transfer.artifact import OVERHEAD, SEGMENT, Artifact
from warmpod.transfer.backends.interface import Blob

# Every node asks for the same ranges, so that a cache on the way can serve them.
_SIZE = 8 * SEGMENT


class Piece(NamedTuple):
    blob: Blob
    # Among the snapshot's bytes.
    start: int
    end: int
    # Within the blob, as it is stored.
    offset: int
    stored: int


def of(artifact: Artifact, has_ranges: bool) -> list[Piece]:
    """Only an encrypted blob can be authenticated in parts. Any other has one digest."""
    span, found = artifact.descriptor.span, []
    size = _SIZE if has_ranges and artifact.descriptor.data_key else span
    for blob in artifact.blobs:
        first, last = blob.start, blob.end
        for start in range(first, last, size):
            offset = (start - first) // SEGMENT * (SEGMENT + OVERHEAD)
            stored = min(size // SEGMENT * (SEGMENT + OVERHEAD), blob.size - offset)
            found.append(Piece(blob, start, min(start + size, last), offset, stored))
    return found


def in_order(
    artifact: Artifact, pieces: list[Piece], packs: Callable[[], Iterable[str] | None]
) -> Iterator[Piece]:
    """All but the packs come first. `packs` gives their order, once the memory map has arrived."""
    extents, ends = incoming.extents(artifact.manifest), [piece.end for piece in pieces]
    left = dict(enumerate(pieces))

    def holding(names: Iterable[str]) -> Iterator[Piece]:
        for start, end in (extents[name] for name in names if name in extents):
            index = bisect.bisect_right(ends, start)
            while index < len(pieces) and pieces[index].start < end:
                if piece := left.pop(index, None):
                    yield piece
                index += 1

    yield from holding(name for name in extents if not ondisk.is_pack(name))
    # Meanwhile, any piece keeps the link busy.
    while left and (order := packs()) is None:
        yield left.popitem()[1]
    if left:
        yield from holding(order or ())
        yield from left.values()
