"""Read and verify the steps of a snapshot's packs."""

import os
from collections.abc import Callable

from warmpod.linux import page_cache
from warmpod.snapshot import memory_map, ondisk
from warmpod.snapshot.memory_map import Block
from warmpod.snapshot.ondisk import Layout


class Reader:
    """One thread's buffer and open packs. What it returns is valid until its next read."""

    def __init__(self, layout: Layout, on_disk_read: Callable[[], None]) -> None:
        self._layout, self._on_disk_read = layout, on_disk_read
        self.buffer = page_cache.aligned_buffer(memory_map.MAX_STEP)
        self._packs: dict[int, tuple[int, int]] = {}
        self._decompress: Callable[[memoryview, int], memoryview] | None = None

    def close(self) -> None:
        while self._packs:
            os.close(self._packs.popitem()[1][0])

    def read(self, step: Block) -> memoryview:
        try:
            stored = self._stored(step)
        except OSError as error:
            raise ondisk.damaged(self._layout, f"it cannot be read: {error}") from None
        if memory_map.checksum(stored) != step.checksum:
            name = os.path.relpath(self._layout.pack(step.pack), self._layout.path)
            raise ondisk.damaged(self._layout, f"{name} does not match its checksum")
        if step.stored == step.size:
            return stored
        if self._decompress is None:
            # Most snapshots do without, and the import takes time.
            from warmpod.shim.memory import compression

            self._decompress = compression.Decompressor()
        return self._decompress(stored, step.size)

    def _stored(self, step: Block) -> memoryview:
        if step.pack not in self._packs:
            fd = os.open(self._layout.pack(step.pack), os.O_RDONLY)
            if not (is_cached := page_cache.is_mostly_cached(fd)):
                self._on_disk_read()
            is_direct = not is_cached and page_cache.bypass(fd)
            self._packs[step.pack] = fd, page_cache.ALIGNMENT if is_direct else 1
        fd, unit = self._packs[step.pack]
        lead = step.offset % unit
        length = -(-(lead + step.stored) // unit) * unit
        count = os.preadv(fd, [self.buffer[:length]], step.offset - lead)
        return self.buffer[lead : min(count, lead + step.stored)]
