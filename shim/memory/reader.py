"""Read and verify the steps of a snapshot's packs.

A pack in the page cache is mapped, so that its bytes are copied only into the process. Any other
is read into a buffer, by the disk itself if the filesystem allows.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from warmpod.linux import page_cache, syscalls
from warmpod.snapshot import memory_map, ondisk
from warmpod.snapshot.memory_map import Block, Range
from warmpod.snapshot.ondisk import Layout

# Up to this much is mapped and written at a time.
_RUN = 4 << 20
# A mapping that begins and ends on such a boundary can use the page cache's huge pages.
_ALIGNMENT = 2 << 20


class _OpenPack(NamedTuple):
    fd: int
    size: int
    is_mapped: bool
    # Of a read's offset and length.
    unit: int = 1


class Reader:
    """One thread's buffer. `await_pack` returns once a pack that is being fetched is complete."""

    def __init__(
        self, layout: Layout, await_pack: Callable[[int], None], on_disk_read: Callable[[], None]
    ) -> None:
        self._layout, self._await_pack, self._on_disk_read = layout, await_pack, on_disk_read
        self.buffer = page_cache.aligned_buffer(memory_map.MAX_STEP)
        self._decompress: Callable[[memoryview, int], memoryview] | None = None

    def verified(self, steps: Sequence[Block]) -> Iterator[tuple[int, list[Range]]]:
        """The address of some bytes, which is valid until the next, and where those bytes go."""
        packs: dict[int, _OpenPack] = {}
        with ExitStack() as stack:
            for run in _runs(steps):
                if (number := run[0].pack) not in packs:
                    self._await_pack(number)
                try:
                    pack = packs[number] = packs.get(number) or self._open(number, stack)
                    if pack.is_mapped and run[0].stored == run[0].size:
                        yield from self._mapped(pack, run)
                    else:
                        yield from ((self._buffered(pack, step), step.ranges) for step in run)
                except OSError as error:
                    raise ondisk.damaged(self._layout, f"it cannot be read: {error}") from None

    def _open(self, number: int, stack: ExitStack) -> _OpenPack:
        fd = stack.enter_context(syscalls.closing(os.open(self._layout.pack(number), os.O_RDONLY)))
        # Without the lease, a byte could change after it has been verified.
        is_steady = page_cache.keep_writers_out(fd)
        size, cached = os.fstat(fd).st_size, page_cache.cached_share(fd)
        if cached > 0.5:
            return _OpenPack(fd, size, is_mapped=is_steady and cached == 1)
        self._on_disk_read()
        return _OpenPack(fd, size, False, page_cache.ALIGNMENT if page_cache.bypass(fd) else 1)

    def _mapped(self, pack: _OpenPack, run: list[Block]) -> Iterator[tuple[int, list[Range]]]:
        start, end = run[0].offset - run[0].offset % _ALIGNMENT, run[-1].offset + run[-1].size
        if end > pack.size:
            raise OSError("a pack is cut short")
        length = min(end + -end % _ALIGNMENT, pack.size) - start
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        with syscalls.mapped(length, mmap.PROT_READ, flags, pack.fd, start) as address:
            for step in run:
                self._verify(step, page_cache.view_at(address + step.offset - start, step.size))
            yield address + run[0].offset - start, [part for step in run for part in step.ranges]

    def _buffered(self, pack: _OpenPack, step: Block) -> int:
        lead = step.offset % pack.unit
        length = -(-(lead + step.stored) // pack.unit) * pack.unit
        count = os.preadv(pack.fd, [self.buffer[:length]], step.offset - lead)
        self._verify(step, stored := self.buffer[lead : min(count, lead + step.stored)])
        if step.stored == step.size:
            return page_cache.address_of(stored)
        if self._decompress is None:
            # Most snapshots do without, and the import takes time.
            from warmpod.shim.memory import compression

            self._decompress = compression.Decompressor()
        return page_cache.address_of(self._decompress(stored, step.size))

    def _verify(self, step: Block, stored: memoryview) -> None:
        if memory_map.checksum(stored) != step.checksum:
            name = ondisk.pack_name(step.pack)
            raise ondisk.damaged(self._layout, f"{name} does not match its checksum")


def _runs(steps: Sequence[Block]) -> Iterator[list[Block]]:
    """Join the uncompressed steps that follow each other in a pack."""
    run: list[Block] = []
    for step in steps:
        if run and not (
            (run[-1].pack, run[-1].offset + run[-1].stored) == (step.pack, step.offset)
            and (run[-1].stored, step.stored) == (run[-1].size, step.size)
            and step.offset + step.size - run[0].offset <= _RUN
        ):
            yield run
            run = []
        run.append(step)
    if run:
        yield run
