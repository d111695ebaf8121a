"""Turn a dump's pages into packs and a map. The source pod is serving again meanwhile."""

import itertools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from pyfastcdc import FastCDC

from warmpod.api.settings import Compress
from warmpod.linux import atomicfile, page_cache, parallel
from warmpod.linux.syscalls import closing
from warmpod.shim.memory import compression, process_memory, segments
from warmpod.shim.memory.dedup import Dedup
from warmpod.shim.memory.segments import Segment
from warmpod.snapshot import memory_map
from warmpod.snapshot.manifest import Memory
from warmpod.snapshot.memory_map import Batch, Block, Chunk, Range
from warmpod.snapshot.ondisk import Layout

# Chunks are cut by their content, so equal weights are found at any address.
_MEAN_CHUNK = 256 << 10
_MAX_CHUNK = 1 << 20
# With a chunk on top, and the padding of a direct read, it stays under MAX_STEP.
_USUAL_STEP = 768 << 10
# Each holds a segment.
_MAX_THREADS = 4
_AT_ONCE = 32
# On a node without huge pages, zeros are faulted in for the GPU driver in blocks of this size.
_PREFAULT_BLOCK = 2 << 20
# Below this, the time to read a snapshot is not worth a measurement.
_LEAST_COMPRESSED = 16 << 20


class _Packed(NamedTuple):
    batch: Batch
    chunks: list[Chunk]
    counts: Counter[str]


def write(
    staged: Layout,
    pieces: Iterator[Segment],
    dedup: Dedup,
    compress: Compress,
    meanwhile: Callable[[], None],
) -> Memory:
    os.makedirs(staged.memory, mode=0o700, exist_ok=True)
    threads, totals = min(parallel.cores(), _MAX_THREADS), Counter[str]()
    packer, used = _Packer(staged, dedup, compress), set()
    with open(staged.memory_map, "xb") as plan, open(staged.memory_chunks, "xb") as index:
        while some := list(itertools.islice(pieces, _AT_ONCE)):
            packer.choose_ratio(some)
            for batch, chunks, counts in parallel.each(packer.pack, some, threads):
                if batch.steps or batch.huge:
                    memory_map.write_batch(plan, batch)
                memory_map.write_chunks(index, chunks)
                used |= {step.pack for step in batch.steps}
                totals += counts
            meanwhile()
    for pack in dedup.linked - used:
        os.unlink(staged.pack(pack))
    return Memory(**totals)


class _Packer:
    def __init__(self, staged: Layout, dedup: Dedup, compress: Compress) -> None:
        self._staged, self._dedup = staged, dedup
        self._ratio = {Compress.AUTO: None, Compress.ALWAYS: 0.9, Compress.NEVER: 0.0}[compress]
        self._huge = process_memory.huge_page_size()
        self._spare: list[memoryview] = []

    def choose_ratio(self, some: list[Segment]) -> None:
        """Measure the storage once, before these segments leave holes in the dump."""
        largest = max(some, key=lambda segment: segment.size)
        if self._ratio is None and largest.size >= _LEAST_COMPRESSED:
            rate = compression.read_rate(largest.pages.paths[0])
            self._ratio = compression.worthwhile_ratio(rate, parallel.cores())

    def pack(self, segment: Segment) -> _Packed:
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = page_cache.aligned_buffer(segments.SIZE)
        block = self._huge or (_PREFAULT_BLOCK if segment.source.stage else 0)
        ranges, huge = segments.read(segment, buffer, block)
        data = buffer[: sum(size for _, size in ranges)]
        counts = Counter(loaded=len(data), zero=segment.size - len(data))
        chunks, checksums = self._store(data, counts)
        steps = _steps(data, chunks, checksums, ranges)
        self._spare.append(buffer)
        source = segment.source
        counts["shared"] = len(data) if source.shared else 0
        return _Packed(Batch(source.stage, source.pid, source.shared, huge, steps), chunks, counts)

    def _store(self, data: memoryview, counts: Counter[str]) -> tuple[list[Chunk], list[int]]:
        """Where each chunk of the data is, and the checksum of what is stored there."""
        cutter = FastCDC(_MEAN_CHUNK, max_size=_MAX_CHUNK)
        parts = [data[cut.offset : cut.offset + cut.length] for cut in cutter.cut_buf(data)]
        digests = [memory_map.checksum(part) for part in parts]
        known = self._dedup.candidates(digests)
        pack, chunks, checksums = int.from_bytes(os.urandom(7), "big"), [], []
        compress, decompress = compression.Compressor(self._ratio or 0), compression.Decompressor()
        new: list[bytes | memoryview] = []
        size = 0
        for part, digest in zip(parts, digests, strict=True):
            chunk = known.get(digest)
            stored = self._if_equal(chunk, part, decompress) if chunk else None
            if chunk and stored:
                counts["reused"] += chunk.size
            else:
                stored = compress(part)
                chunk = Chunk(digest, pack, size, len(stored), len(part))
                new.append(stored)
                size += len(stored)
                counts["compressed"] += chunk.size - chunk.stored
            chunks.append(chunk)
            checksums.append(digest if chunk.stored == chunk.size else memory_map.checksum(stored))
        if new:
            _write_pack(self._staged.pack(pack), new)
        self._dedup.add([chunk for chunk in chunks if chunk.pack == pack])
        return chunks, checksums

    def _if_equal(
        self, chunk: Chunk, part: memoryview, decompress: compression.Decompressor
    ) -> bytes | memoryview | None:
        """The digest alone would let in a damaged pack, or a collision that a pod has crafted."""
        if chunk.size != len(part) or chunk.stored > chunk.size:
            return None
        with suppress(OSError, ValueError):
            with closing(os.open(self._staged.pack(chunk.pack), os.O_RDONLY)) as fd:
                stored = os.pread(fd, chunk.stored, chunk.offset)
            whole = stored if chunk.stored == chunk.size else bytes(decompress(stored, chunk.size))
            if len(stored) == chunk.stored and whole == bytes(part):
                return stored
        return None


def _write_pack(path: str, parts: list[bytes | memoryview]) -> None:
    """In one call, so that the page cache takes huge pages, which the loader maps far quicker."""
    with atomicfile.writing(path) as file:
        written = os.writev(file.fileno(), parts)
        for part in parts:
            file.write(part[written:])
            written = max(0, written - len(part))


def _steps(
    data: memoryview, chunks: Sequence[Chunk], checksums: Sequence[int], ranges: list[Range]
) -> list[Block]:
    """Plain chunks that follow each other in a pack are read together."""
    steps: list[Block] = []
    for chunk, checksum in zip(chunks, checksums, strict=True):
        last = steps[-1] if steps else None
        if (
            last
            and (last.pack, last.offset + last.stored) == (chunk.pack, chunk.offset)
            and (last.stored, chunk.stored) == (last.size, chunk.size)
            and last.size < _USUAL_STEP
        ):
            last.stored = last.size = last.size + chunk.size
        else:
            steps.append(Block(chunk.pack, chunk.offset, chunk.stored, chunk.size, checksum, []))
    pending, position = deque(ranges), 0
    for step in steps:
        if step.stored == step.size:
            step.checksum = memory_map.checksum(data[position : position + step.size])
        position, left = position + step.size, step.size
        while left:
            address, size = pending.popleft()
            if size > left:
                pending.appendleft((address + left, size - left))
            step.ranges.append((address, min(size, left)))
            left -= min(size, left)
    return steps
