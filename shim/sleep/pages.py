"""Move a held container's memory to disk, and back into the same processes.

The files have no names, so nobody else can open them, and they go when this process does. Pages
that equal those in the container's snapshot are not written: its packs are kept open instead.
"""

import bisect
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, cast

from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.linux import page_cache, processes, syscalls
from warmpod.linux.ptrace import Hold
from warmpod.shim.memory import load, process_memory
from warmpod.shim.memory.reader import Reader
from warmpod.shim.memory.spans import without
from warmpod.shim.sleep import areas
from warmpod.shim.sleep.areas import Span
from warmpod.snapshot import memory_map, ondisk
from warmpod.snapshot.memory_map import MAX_STEP, Batch, Block, Range
from warmpod.snapshot.ondisk import Layout
from warmpod.store import local

_PAGE, _PACK = mmap.PAGESIZE, 32 << 20
_ZEROS = bytes(MAX_STEP)


class _Packs:
    """To the loader it is a Layout."""

    def __init__(self, name: str) -> None:
        self.path, self.fds = name, dict[int, int]()

    def pack(self, number: int) -> str:
        return syscalls.through(self.fds[number])


class Pages(ExitStack):
    """`check` raises to give up. Nothing has been dropped by then."""

    def __init__(self, settings: Settings, hold: Hold, check: Callable[[], None]) -> None:
        super().__init__()
        self._settings, self._hold, self._check = settings, hold, check
        self._reused, self._own = _Packs("of this container"), _Packs("of this sleep")
        # The container's own pages are loaded second, over those of the snapshot.
        self._batches: dict[_Packs, list[Batch]] = {self._reused: [], self._own: []}
        self._areas: dict[int, list[areas.Area]] = {}
        self._buffer = page_cache.aligned_buffer(MAX_STEP)
        self.size = self.written = 0

    def save(self, init: int, snapshot: str) -> None:
        inner = {pid: number for number, pid in processes.by_inner_pid(init).items()}
        shared: set[tuple[int, int, int]] = set()
        for pid in filter(self._hold.may_advise, self._hold.pids):
            found = self._areas[pid] = areas.droppable(pid, self._hold.kernel_writes(pid), shared)
            self.size += sum(area.end - area.start for area in found)
        lent = self._snapshot_batches(snapshot)
        for pid, found in self._areas.items():
            spans = areas.joined([(area.start, area.end) for area in found])
            covered, changed = self._reuse(pid, spans, lent.get(inner[pid], []), snapshot)
            # A page that is left out reads as zeros, unless a file lies behind it.
            for is_anonymous in (True, False):
                some = [(a.start, a.end) for a in found if a.is_anonymous is is_anonymous]
                self._write(pid, without(areas.joined(some), covered), skips_zeros=is_anonymous)
            self._write(pid, areas.joined(changed), skips_zeros=False)
        for fd in self._own.fds.values():
            self._check()
            os.fdatasync(fd)

    def drop(self) -> None:
        self._hold.guard()
        for pid, found in self._areas.items():
            self._hold.advise(pid, [(a.start, a.end - a.start, a.advice) for a in found])

    def load(self) -> None:
        pids = {pid: pid for pid in self._areas}
        for packs, batches in self._batches.items():
            load.fill(cast(Any, packs), batches, pids, self._settings.memory)

    def _snapshot_batches(self, path: str) -> dict[int, list[Batch]]:
        found: dict[int, list[Batch]] = {}
        with suppress(OSError, SnapshotError):
            if path and (manifest := ondisk.load(path, "", "").manifest) and manifest.memory.loaded:
                ondisk.verify_file(layout := Layout(path), manifest, layout.memory_map)
                for batch in memory_map.batches(layout.memory_map, lambda head: not head.shared):
                    found.setdefault(batch.pid, []).append(batch)
        return found

    def _reuse(
        self, pid: int, spans: list[Span], batches: list[Batch], snapshot: str
    ) -> tuple[list[Span], list[Span]]:
        """Returns what the snapshot's steps will cover, and which of those pages have changed."""
        covered, changed = list[Span](), list[Span]()
        self._reused.path = snapshot or self._reused.path
        reader = Reader(cast(Any, self._reused), self._keep_open, lambda: None)
        for batch in batches:
            self._check()
            kept = []
            for step in (s for s in batch.steps if all(_within(spans, *r) for r in s.ranges)):
                # A snapshot that is damaged or gone only means more to write.
                with suppress(OSError, SnapshotError):
                    differing = self._differing(pid, step, reader)
                    if 2 * _PAGE * len(differing) <= step.size:
                        kept.append(step)
                        covered += [(start, start + size) for start, size in step.ranges]
                        changed += [(page, page + _PAGE) for page in differing]
            # Making a huge page clears its first byte, so the loader must write that one next.
            whole = areas.joined([(at, at + size) for step in kept for at, size in step.ranges])
            huge = [block for block in batch.huge if _within(whole, *block)]
            self._batches[self._reused] += [Batch(0, pid, "", huge, kept)] if kept else []
        return areas.joined(covered), changed

    def _keep_open(self, number: int) -> None:
        if number not in self._reused.fds:
            fd = os.open(Layout(self._reused.path).pack(number), os.O_RDONLY)
            self._reused.fds[number] = self.enter_context(syscalls.closing(fd))

    def _differing(self, pid: int, step: Block, reader: Reader) -> list[int]:
        """The addresses of the step's pages that the process has changed."""
        live, found = bytes(self._read(pid, step.ranges)), []
        for address, _ in reader.verified([step]):
            stored = page_cache.view_at(address, step.size)
            for at, offset, size in () if live.startswith(stored) else _pages_of(step.ranges):
                if not live.startswith(stored[offset : offset + size], offset):
                    found.append(at - at % _PAGE)
        return found

    def _read(self, pid: int, ranges: list[Range]) -> memoryview:
        with process_memory.opened(pid) as target:
            return self._buffer[: target.read(page_cache.address_of(self._buffer), ranges)]

    def _write(self, pid: int, spans: list[Span], skips_zeros: bool) -> None:
        batch = None
        for ranges in _steps(spans):
            self._check()
            if _ZEROS.startswith(data := self._read(pid, ranges)) and skips_zeros:
                continue
            number, offset = self._append(data)
            if batch is None or batch.steps[-1].pack != number:
                self._batches[self._own].append(batch := Batch(0, pid, "", [], []))
            if ranges == [(ranges[0][0], MAX_STEP)] and process_memory.huge_page_size() == MAX_STEP:
                batch.huge += ranges
            checksum = memory_map.checksum(data)
            batch.steps.append(Block(number, offset, len(data), len(data), checksum, ranges))

    def _append(self, data: memoryview) -> tuple[int, int]:
        fds = self._own.fds
        if not fds or os.lseek(fds[len(fds) - 1], 0, os.SEEK_CUR) + len(data) > _PACK:
            store = local.Store(self._settings.store_dir)
            store.require_room(_PACK, self._settings.store.min_free)
            fd = os.open(self._settings.store_dir, os.O_TMPFILE | os.O_EXCL | os.O_WRONLY, 0o600)
            fds[len(fds)] = self.enter_context(syscalls.closing(fd))
        offset, left = os.lseek(fd := fds[len(fds) - 1], 0, os.SEEK_CUR), data
        while left:
            left = left[os.write(fd, left) :]
        self.written += len(data)
        return len(fds) - 1, offset


def _within(spans: list[Span], start: int, size: int) -> bool:
    at = bisect.bisect_right(spans, (start, 1 << 64)) - 1
    return at >= 0 and start + size <= spans[at][1]


def _pages_of(ranges: list[Range]) -> Iterator[tuple[int, int, int]]:
    """The address of each page's part, its offset among the ranges' bytes, and its size."""
    offset = 0
    for start, size in ranges:
        for at in (start, *range(start - start % _PAGE + _PAGE, start + size, _PAGE)):
            length = min(_PAGE - at % _PAGE, start + size - at)
            yield at, offset, length
            offset += length


def _steps(spans: list[Span]) -> Iterator[list[Range]]:
    """A whole aligned block is a step by itself, so that it can become a huge page."""
    step, room = list[Range](), MAX_STEP
    for start, end in spans:
        while start < end:
            size = min(end - start, MAX_STEP - start % MAX_STEP)
            if size > room or len(step) == MAX_STEP // _PAGE:
                yield step
                step, room = [], MAX_STEP
            step.append((start, size))
            start, room = start + size, room - size
    if step:
        yield step
