"""Gives a stopped process huge pages, with no mark on its mappings and no lock for each page.

MADV_COLLAPSE holds the process's memory lock while it clears each page, so the loader's threads
would take turns. In place of that, they fill a spare mapping that is marked MADV_HUGEPAGE, where
faults run side by side. UFFDIO_MOVE then puts its page tables where they belong, without a copy.
"""

import bisect
import errno
import itertools
import mmap
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from warmpod.linux import atomicfile, ptrace, syscalls
from warmpod.linux.userfault import (
    API,
    CLOSE,
    IOCTL,
    MISSING_PAGES,
    MMAP,
    MUNMAP,
    REGISTER,
    VERSION,
)
from warmpod.shim.memory.spans import joined
from warmpod.snapshot.memory_map import Range

# Below this, taking hold of the process costs more than it saves.
_LEAST = 128 << 20
# System calls of x86-64.
_MADVISE, _USERFAULTFD = 28, 323
_MOVE = 0xC028AA05
_USER_MODE_ONLY, _CAN_MOVE, _ALLOW_HOLES = 1, 1 << 16, 2
_NO_RESERVE = 0x4000
_MAPPING = re.compile(r"^(\w+)-(\w+) rw-p .*\n(?:[A-Z].*\n)*?VmFlags:(.*)", re.MULTILINE)
# The kernel moves no pages into a locked mapping, and one with "nh" must get no huge ones.
_UNFIT = {"lo", "nh"}


class SpareMapping:
    """Raises OSError if the kernel cannot move pages, as it can from Linux 6.8."""

    def __init__(self, pid: int, blocks: Sequence[Range]) -> None:
        self._pid, self._page = pid, blocks[0][1]
        self._mappings = _fit_mappings(pid)
        # The kernel moves pages within one mapping at a time.
        wanted = joined([(start, start + size) for start, size in blocks])
        self._runs = list(_aligned_overlaps(wanted, self._mappings, self._page))
        self._ends = [end for _, end in self._runs]
        self._offsets = [0, *itertools.accumulate(end - start for start, end in self._runs)]
        self._size = self._offsets[-1] + 2 * self._page
        rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        with self._calling() as call:
            self._start = call(MMAP, 0, self._size, rights, flags | _NO_RESERVE, -1, 0)
            try:
                with self._userfaultfd(call):
                    # The first small page holds the arguments of system calls.
                    self._base = self._start - self._start % self._page + self._page
                    call(_MADVISE, self._base, self._offsets[-1], mmap.MADV_HUGEPAGE)
            except OSError:
                call(MUNMAP, self._start, self._size)
                raise

    @staticmethod
    def is_worth_it(blocks: Sequence[Range]) -> bool:
        return ptrace.HAS_REGISTERS and sum(size for _, size in blocks) >= _LEAST

    def redirected(self, ranges: Sequence[Range]) -> list[Range]:
        """Where to write the bytes that belong in these ranges."""
        found = []
        for start, size in ranges:
            end = start + size
            while start < end:
                index = bisect.bisect_right(self._ends, start)
                first, last = self._runs[index] if index < len(self._runs) else (end, end)
                if start < first:
                    place, stop = start, min(end, first)
                else:
                    place, stop = self._base + self._offsets[index] + start - first, min(end, last)
                found.append((place, stop - start))
                start = stop
        return found

    def move_into_place(self) -> None:
        """Afterwards the process has neither the mapping nor a descriptor of ours."""
        with self._calling() as call:
            with self._userfaultfd(call) as fd:
                # Whole mappings, because a part would split one.
                for start, end in self._mappings:
                    if any(start <= first < end for first, _ in self._runs):
                        self._ioctl(call, fd, REGISTER, start, end - start, MISSING_PAGES, 0)
                for (start, end), offset in zip(self._runs, self._offsets, strict=False):
                    self._move(call, fd, self._base + offset, start, end - start)
            call(MUNMAP, self._start, self._size)

    def _move(
        self, call: ptrace.CallInProcess, fd: int, source: int, target: int, size: int
    ) -> None:
        done = 0
        while done < size:
            try:
                self._ioctl(
                    call, fd, _MOVE, target + done, source + done, size - done, _ALLOW_HOLES, 0
                )
                return
            except OSError as error:
                if error.errno != errno.EAGAIN:
                    raise
            # The kernel was migrating a page. The last argument says how far the move has got.
            with syscalls.closing(os.open(f"/proc/{self._pid}/mem", os.O_RDONLY)) as memory:
                done += max(0, struct.unpack("32xq", os.pread(memory, 40, self._start))[0])

    @contextmanager
    def _calling(self) -> Iterator[ptrace.CallInProcess]:
        with ptrace.Hold(self._pid, is_stopped=True) as hold:
            if not hold.may_call(self._pid):
                raise OSError(errno.ENOEXEC, "the process takes no system calls from warmpod")
            with hold.calling(self._pid) as call:
                yield call

    @contextmanager
    def _userfaultfd(self, call: ptrace.CallInProcess) -> Iterator[int]:
        """Only the process itself may move its pages."""
        fd = call(_USERFAULTFD, os.O_CLOEXEC | _USER_MODE_ONLY)
        try:
            self._ioctl(call, fd, API, VERSION, _CAN_MOVE, 0)
            yield fd
        finally:
            call(CLOSE, fd)

    def _ioctl(self, call: ptrace.CallInProcess, fd: int, request: int, *fields: int) -> None:
        with syscalls.closing(os.open(f"/proc/{self._pid}/mem", os.O_WRONLY)) as memory:
            os.pwrite(memory, struct.pack(f"{len(fields)}Q", *fields), self._start)
        call(IOCTL, fd, request, self._start)


def _fit_mappings(pid: int) -> list[tuple[int, int]]:
    found = _MAPPING.findall(atomicfile.read_text(f"/proc/{pid}/smaps"))
    return [
        (int(start, 16), int(end, 16))
        for start, end, flags in found
        if _UNFIT.isdisjoint(flags.split())
    ]


def _aligned_overlaps(
    spans: list[tuple[int, int]], mappings: list[tuple[int, int]], page: int
) -> Iterator[tuple[int, int]]:
    ends = [end for _, end in mappings]
    for start, end in spans:
        for first, last in itertools.islice(mappings, bisect.bisect_right(ends, start), None):
            if first >= end:
                break
            low, high = max(start, first + -first % page), min(end, last - last % page)
            if low < high:
                yield low, high
