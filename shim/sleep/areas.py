"""Which of a held process's pages can be dropped, and written back later."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.linux import atomicfile, procfs, syscalls
from warmpod.shim.memory.spans import without

# A start and an end.
Span = tuple[int, int]

_PAGE = mmap.PAGESIZE
_SHARED_ANONYMOUS = "/dev/zero (deleted)"
# Locked, a device's, watched by userfaultfd, hugetlb, sealed, or kept from a fork for DMA's sake.
_UNSAFE = {"lo", "io", "pf", "mm", "um", "uw", "ui", "ht", "sl", "dc"}
# With these the kernel may write to the memory although every thread is held.
_ASYNCHRONOUS = ("/[aio]", "anon_inode:[io_uring]")
_MAPPING = re.compile(
    r"^(\w+)-(\w+) rw.([ps]) (\w+) \S+ (\d+) *(.*)\n(?:[A-Z].*\n)*?"
    r"Anonymous: +(\d+) kB\n(?:[A-Z].*\n)*?VmFlags:(.*)",
    re.MULTILINE,
)
# From the top byte of a pagemap entry: present, not a file's, and in no other process.
_IS_OWN = bytes(byte & 0xA1 == 0x81 for byte in range(256))
_PAGES_AT_ONCE = 1 << 18


class Area(NamedTuple):
    start: int
    end: int
    advice: int
    is_anonymous: bool


def droppable(pid: int, keep: Span, shared: set[tuple[int, int, int]]) -> list[Area]:
    """`shared` collects the shared memory that is accounted for, so that it is saved only once."""
    text, found = atomicfile.read_text(f"/proc/{pid}/smaps"), []
    if procfs.status(pid)["VmPin"].split()[0] != "0" or any(k in text for k in _ASYNCHRONOUS):
        return []
    kept = [(keep[0] - keep[0] % _PAGE, keep[1] + -keep[1] % _PAGE)]
    for first, last, kind, offset, inode, path, anonymous, flags in _MAPPING.findall(text):
        start, end = int(first, 16), int(last, 16)
        if _UNSAFE & set(flags.split()):
            continue
        if kind == "p" and int(anonymous):
            spans = without(joined(list(_own_pages(pid, start, end))), kept)
            found += [Area(*span, mmap.MADV_DONTNEED, inode == "0") for span in spans]
        part = int(inode), int(offset, 16), end - start
        if kind == "s" and path == _SHARED_ANONYMOUS and part not in shared:
            shared.add(part)
            spans = without(list(_allocated(pid, start, end, part[1])), kept)
            found += [Area(*span, mmap.MADV_REMOVE, True) for span in spans]
    return found


def joined(spans: list[Span]) -> list[Span]:
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def _own_pages(pid: int, start: int, end: int) -> Iterator[Span]:
    """A page that a fork still shares would come back as a copy for each process."""
    with syscalls.closing(os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)) as pagemap:
        for base in range(start, end, _PAGES_AT_ONCE * _PAGE):
            count = min(_PAGES_AT_ONCE, (end - base) // _PAGE)
            marks = os.pread(pagemap, 8 * count, base // _PAGE * 8)[7::8].translate(_IS_OWN)
            for run in re.finditer(b"\1+", marks):
                yield base + run.start() * _PAGE, base + run.end() * _PAGE


def _allocated(pid: int, start: int, end: int, offset: int) -> Iterator[Span]:
    with syscalls.closing(os.open(f"/proc/{pid}/map_files/{start:x}-{end:x}", os.O_RDONLY)) as fd:
        at, limit = offset, offset + end - start
        # The search for data fails past the last of it.
        with suppress(OSError):
            while (first := os.lseek(fd, at, os.SEEK_DATA)) < limit:
                at = min(limit, (hole := os.lseek(fd, first, os.SEEK_HOLE)) + -hole % _PAGE)
                yield start + first - offset, start + at - offset
