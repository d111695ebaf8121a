"""Move a running container's memory to disk.

Each batch is written while the container runs. Its threads are then held for a moment, and what is
still the same is dropped. The files have no names, so they go when this process does. Pages that
equal those in the container's snapshot are not written: its packs are kept open instead.
"""

import bisect
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.linux import (
    cgroups,
    page_cache,
    parallel,
    processes,
    procfs,
    ptrace,
    syscalls,
    userfault,
)
from warmpod.shim.memory import process_memory
from warmpod.shim.memory.spans import joined, without
from warmpod.shim.sleep import areas, pager
from warmpod.shim.sleep.areas import Span
from warmpod.shim.sleep.extents import Extent, Extents
from warmpod.snapshot import memory_map, ondisk
from warmpod.snapshot.memory_map import MAX_STEP, Block
from warmpod.snapshot.ondisk import Layout
from warmpod.store import local

_PAGE, _PACK = mmap.PAGESIZE, 32 << 20
# Comparing and dropping this much holds the threads for about a tenth of a second.
_BATCH = 256 << 20
_MADVISE = 28
_ZEROS = bytes(MAX_STEP)
_MOST_THREADS = 8
_FIRST_REQUEST = 1


class _Saved(NamedTuple):
    """Up to MAX_STEP bytes of a process, and the checksum that they had when they were saved."""

    spans: list[Span]
    checksum: int
    # Empty if they were zeros.
    extents: list[Extent]


def is_possible() -> bool:
    return ptrace.HAS_REGISTERS and os.path.exists(userfault.DEVICE)


class DiskPages(ExitStack):
    """After any failure, `load` still brings back what has been dropped."""

    def __init__(self, settings: Settings, init: int, need_wake: Callable[[str], None]) -> None:
        super().__init__()
        self._settings, self._init = settings, init
        self._files = self.enter_context(ExitStack())
        self.pager = self.enter_context(pager.Pager(init, need_wake))
        self._reader = pager.new_reader()
        self._buffer = page_cache.aligned_buffer(MAX_STEP)
        # Descriptors: the userfaultfd of each pid, each pack of the snapshot, and our own packs.
        self._faults: dict[int, int] = {}
        self._lent: dict[str, int] = {}
        self._packs: list[int] = []
        self._huge: dict[int, list[Span]] = {}
        self.size = self.written = 0

    def save(self, snapshot: str, check: Callable[[], None]) -> None:
        """`check` raises to give up."""
        cgroups.join_all_of(self._init, self.pager.guard.pid)
        for inner, pid in processes.by_inner_pid(self._init).items():
            # A process may exit at any time.
            with suppress(*procfs.GONE):
                batch: list[_Saved] = []
                spans, self._huge[pid] = areas.droppable(pid)
                for saved in self._save(pid, spans, snapshot, _steps_in(snapshot, inner)):
                    check()
                    batch.append(saved)
                    if len(batch) * MAX_STEP >= _BATCH:
                        self._drop(pid, batch)
                        batch = []
                if batch:
                    self._drop(pid, batch)

    def load(self) -> None:
        self.pager.load_all(self._settings.memory.threads or min(parallel.cores(), _MOST_THREADS))

    def regain_huge_pages(self) -> None:
        """userfaultfd supplies small pages. Joining them copies them, so nothing waits for it."""

        def collapse() -> None:
            for pid, spans in self._huge.items():
                with suppress(ProcessLookupError), process_memory.opened(pid) as target:
                    for start, end in spans:
                        for block in range(start + -start % MAX_STEP, end - MAX_STEP + 1, MAX_STEP):
                            target.collapse([(block, MAX_STEP)])

        # The request that woke the container comes first.
        timer = threading.Timer(_FIRST_REQUEST, collapse)
        timer.daemon = True
        timer.start()

    def _save(
        self, pid: int, spans: list[Span], snapshot: str, steps: list[Block]
    ) -> Iterator[_Saved]:
        reused: list[Span] = []
        for step in steps:
            if saved := self._reuse(pid, spans, snapshot, step):
                reused += saved.spans
                yield saved
        for group in _groups(without(spans, joined(reused))):
            if data := self._read(pid, group):
                checksum = memory_map.checksum(data)
                is_zero = _ZEROS.startswith(data)
                yield _Saved(group, checksum, [] if is_zero else self._write(group, data, checksum))

    def _reuse(self, pid: int, spans: list[Span], snapshot: str, step: Block) -> _Saved | None:
        """Those whole pages of a step of the snapshot that the process has not changed."""
        covered = [(start, start + size) for start, size in step.ranges]
        if not all(_enclosing(spans, span) for span in covered):
            return None
        live, same = bytes(self._read(pid, covered)), []
        # A snapshot that is damaged or gone only means more to write.
        with suppress(OSError, SnapshotError):
            block = msgspec.structs.replace(step, pack=self._lend(snapshot, step.pack))
            for address, _ in self._reader.verified([block]):
                same = _unchanged(block, live, page_cache.view_at(address, step.size))
        if not same:
            return None
        kept = b"".join(live[each.offset : each.offset + each.end - each.start] for each in same)
        return _Saved([(each.start, each.end) for each in same], memory_map.checksum(kept), same)

    def _lend(self, snapshot: str, number: int) -> int:
        path = Layout(snapshot).pack(number)
        if path not in self._lent:
            self._lent[path] = self._keep(os.open(path, os.O_RDONLY))
        return self._lent[path]

    def _keep(self, fd: int) -> int:
        return self._files.enter_context(syscalls.closing(fd))

    def _read(self, pid: int, spans: list[Span]) -> memoryview:
        """Empty if the process has unmapped some of it, or has exited."""
        ranges = [(start, end - start) for start, end in spans]
        with suppress(OSError), process_memory.opened(pid) as target:
            return self._buffer[: target.read(page_cache.address_of(self._buffer), ranges)]
        return self._buffer[:0]

    def _write(self, spans: list[Span], data: memoryview, checksum: int) -> list[Extent]:
        if not self._packs or os.fstat(self._packs[-1]).st_size + len(data) > _PACK:
            folder = self._settings.store_dir
            local.Store(folder).require_room(_PACK, self._settings.store.min_free)
            flags = os.O_TMPFILE | os.O_EXCL | os.O_WRONLY
            self._packs.append(self._keep(os.open(folder, flags, 0o600)))
        fd = self._packs[-1]
        block = Block(fd, os.fstat(fd).st_size, len(data), len(data), checksum, [])
        with open(fd, "wb", closefd=False) as file:
            file.write(data)
        self.written += len(data)
        extents, offset = [], 0
        for start, end in spans:
            extents.append(Extent(start, end, block, offset))
            offset += end - start
        return extents

    def _drop(self, pid: int, batch: list[_Saved]) -> None:
        # A failed write shows only now.
        for fd in {extent.block.pack for saved in batch for extent in saved.extents}:
            os.fdatasync(fd)
        with ptrace.Hold(self._init) as hold:
            if not hold.may_call(pid):
                return
            mappings = areas.anonymous_mappings(pid)
            usable = without(mappings, [hold.kernel_writes(pid)])
            same = [saved for saved in batch if self._is_same(pid, saved, usable)]
            spans = joined([span for saved in same for span in saved.spans])
            if not spans:
                return
            with hold.calling(pid) as call:
                if pid not in self._faults:
                    self._faults[pid] = userfault.create(pid, call)
                    self.pager.adopt(self._faults[pid], Extents())
                # Whole mappings, because a part would split one, and mremap would then refuse it.
                for start, end in mappings:
                    if any(first < end and start < last for first, last in spans):
                        userfault.register(self._faults[pid], start, end)
                extents = [extent for saved in same for extent in saved.extents]
                with self.pager.dropping(self._faults[pid], extents):
                    for start, end in spans:
                        call(_MADVISE, start, end - start, mmap.MADV_DONTNEED)
                        self.size += end - start

    def _is_same(self, pid: int, saved: _Saved, usable: list[Span]) -> bool:
        is_usable = all(_enclosing(usable, span) for span in saved.spans)
        return is_usable and memory_map.checksum(self._read(pid, saved.spans)) == saved.checksum


def _steps_in(snapshot: str, inner_pid: int) -> list[Block]:
    # A snapshot that is damaged or gone only means more to write.
    with suppress(OSError, SnapshotError):
        manifest = ondisk.load(snapshot, "", "").manifest if snapshot else None
        if manifest and manifest.memory.loaded:
            layout = Layout(snapshot)
            ondisk.verify_file(layout, manifest, layout.memory_map)
            batches = memory_map.batches(
                layout.memory_map, lambda head: head.pid == inner_pid and not head.shared
            )
            return [step for batch in batches for step in batch.steps]
    return []


def _unchanged(block: Block, live: bytes, stored: memoryview) -> list[Extent]:
    """A block's ranges may begin and end inside a page. Such a page is left out."""
    found: list[Extent] = []
    base = 0
    for start, size in block.ranges:
        pages = range(start + -start % _PAGE, start + size - _PAGE + 1, _PAGE)
        equal = []
        for page in pages:
            offset = base + page - start
            if live.startswith(stored[offset : offset + _PAGE], offset):
                equal.append((page, page + _PAGE))
        found += [Extent(a, b, block, base + a - start) for a, b in joined(equal)]
        base += size
    return found


def _enclosing(spans: list[Span], span: Span) -> bool:
    at = bisect.bisect_right(spans, (span[0], 1 << 64)) - 1
    return at >= 0 and span[1] <= spans[at][1]


def _groups(spans: list[Span]) -> Iterator[list[Span]]:
    """Parts of the spans, at most MAX_STEP bytes at a time."""
    group: list[Span] = []
    room = MAX_STEP
    for start, end in spans:
        while start < end:
            size = min(end - start, MAX_STEP - start % MAX_STEP)
            if size > room:
                yield group
                group, room = [], MAX_STEP
            group.append((start, start + size))
            start += size
            room -= size
    if group:
        yield group
