"""Move GPU memory between a snapshot's packs and the GPUs, without entering its processes.

The processes are set up in turn, as a job file requires, and then all of their memory moves at
once. Each block is verified in the pinned buffer that the GPU copies it from.
"""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from warmpod.gpu.device_memory import DeviceMapping, Gpus
from warmpod.gpu.messages import Storage
from warmpod.linux import page_cache, parallel
from warmpod.linux.syscalls import closing
from warmpod.snapshot import gpu_map, memory_map, ondisk
from warmpod.snapshot.gpu_map import BLOCK, BLOCKS_PER_PACK, GpuExtent, Pack
from warmpod.snapshot.ondisk import Layout
from warmpod.store import incoming

# Each has one pinned block.
_THREADS_PER_GPU, _MOST_THREADS = 8, 32
_SPAN = BLOCK * BLOCKS_PER_PACK


class _Job(NamedTuple):
    mapping: DeviceMapping
    start: int
    pack: Pack

    def blocks(self) -> list[tuple[int, int]]:
        end = min(self.start + _SPAN, self.mapping.size)
        return [(at, min(BLOCK, end - at)) for at in range(self.start, end, BLOCK)]


def checkpoint(gpus: Gpus, pids: Sequence[int], storage: Storage) -> None:
    begun = [gpus.begin_checkpoint(pid) for pid in pids]
    found = zip(storage.inner_pids, begun, strict=True)
    save(gpus, Layout(storage.path), [(pid, m) for pid, one in found for m in one.mappings])
    for operation in reversed(begun):
        gpus.complete(operation)


def restore(
    gpus: Gpus, pids: Sequence[int], pairs: Sequence[tuple[str, str]], storage: Storage
) -> None:
    """If this fails, no operation is completed, so no process can use what was written."""
    with incoming.reading(storage.path, storage.incoming) as (layout, log):
        manifest = None if log is None else ondisk.load(layout.path, "", "").manifest
        until = storage.fetch_until or math.inf
        wait = incoming.pack_waiter(log, manifest, storage.stall, until) if manifest else None
        begun = [gpus.begin_restore(pid, pairs) for pid in pids]
        found = zip(storage.inner_pids, begun, strict=True)
        load(gpus, layout, [(pid, m) for pid, one in found for m in one.mappings], wait)
    for operation in reversed(begun):
        gpus.complete(operation)


def save(gpus: Gpus, layout: Layout, mapped: list[tuple[int, DeviceMapping]]) -> None:
    zeros, first = bytes(BLOCK), int.from_bytes(os.urandom(7), "big") >> 1

    def work(job: _Job, buffer: memoryview) -> None:
        with open(path := layout.pack(job.pack.number), "xb") as file:
            for offset, size in job.blocks():
                gpus.read(job.mapping, offset, block := buffer[:size])
                is_zero = zeros.startswith(block)
                job.pack.checksums.append(None if is_zero else memory_map.checksum(block))
                file.write(b"" if is_zero else block)
            if not file.tell():
                os.unlink(path)

    os.makedirs(layout.memory, mode=0o700, exist_ok=True)
    extents = [
        GpuExtent(pid, m.gpu, m.size, [Pack(0, []) for _ in range(0, m.size, _SPAN)])
        for pid, m in mapped
    ]
    jobs = _by_turns(extents, [mapping for _, mapping in mapped])
    # A fetch takes them in the order of their names.
    for number, job in enumerate(jobs, start=first):
        job.pack.number = number
    _run(gpus, jobs, work)
    gpu_map.write(layout.gpu_map, extents)


def load(
    gpus: Gpus,
    layout: Layout,
    mapped: list[tuple[int, DeviceMapping]],
    await_pack: Callable[[int], None] | None = None,
) -> None:
    def work(job: _Job, buffer: memoryview) -> None:
        with ExitStack() as stack:
            fd, position = None, 0
            for (offset, size), checksum in zip(job.blocks(), job.pack.checksums, strict=True):
                if checksum is None:
                    gpus.clear(job.mapping, offset, size)
                    continue
                if fd is None and await_pack:
                    await_pack(job.pack.number)
                try:
                    if fd is None:
                        path = layout.pack(job.pack.number)
                        fd = stack.enter_context(closing(os.open(path, os.O_RDONLY)))
                    count = _read(fd, buffer, position)
                except OSError as error:
                    raise ondisk.damaged(layout, f"it cannot be read: {error}") from None
                if count < size or memory_map.checksum(buffer[:size]) != checksum:
                    name = ondisk.pack_name(job.pack.number)
                    raise ondisk.damaged(layout, f"{name} does not match its checksum")
                gpus.write(job.mapping, offset, buffer[:size])
                position += size

    extents = gpu_map.read(layout.gpu_map)
    places = {(pid, mapping.gpu, mapping.size): mapping for pid, mapping in mapped}
    wanted = [(extent.pid, extent.gpu, extent.size) for extent in extents]
    if sorted(wanted) != sorted(places) or len(places) != len(mapped):
        raise RuntimeError("the driver has mapped other GPU memory than the snapshot holds")
    _run(gpus, _by_turns(extents, [places[place] for place in wanted]), work)


def _read(fd: int, buffer: memoryview, position: int) -> int:
    """If the pack is not in the page cache, the disk writes straight into the pinned buffer."""
    if not position and page_cache.cached_share(fd) <= 0.5 and page_cache.bypass(fd):
        # Some kernels refuse a direct read into the driver's memory.
        with suppress(OSError):
            return os.preadv(fd, [buffer], 0)
        page_cache.use(fd)
    return os.preadv(fd, [buffer], position)


def _by_turns(extents: list[GpuExtent], mappings: list[DeviceMapping]) -> list[_Job]:
    """So that all of the GPUs are busy at once."""
    each = (
        [_Job(mapping, index * _SPAN, pack) for index, pack in enumerate(extent.packs)]
        for extent, mapping in zip(extents, mappings, strict=True)
    )
    return [job for turn in itertools.zip_longest(*each) for job in turn if job]


def _run(gpus: Gpus, jobs: list[_Job], work: Callable[[_Job, memoryview], None]) -> None:
    used = len({job.mapping.gpu for job in jobs})
    count = min(_THREADS_PER_GPU * used, _MOST_THREADS, len(jobs))
    with ExitStack() as stack:
        spare = [stack.enter_context(gpus.pinned(BLOCK)) for _ in range(count)]

        def with_buffer(job: _Job) -> None:
            buffer = spare.pop()
            try:
                work(job, buffer)
            finally:
                spare.append(buffer)

        parallel.each(with_buffer, jobs, count)
