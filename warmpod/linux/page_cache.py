"""Reading past the page cache, and asking what is in it."""

import ctypes
import fcntl
import mmap
import os
from contextlib import suppress

from warmpod.linux import atomicfile, syscalls

# Enough for the logical block size of any device.
ALIGNMENT = 4096


def available_memory() -> int:
    return int(atomicfile.read_text("/proc/meminfo").partition("MemAvailable:")[2].split()[0]) << 10


def is_mostly_cached(fd: int) -> bool:
    size = os.fstat(fd).st_size
    flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    with syscalls.mapped(size, mmap.PROT_READ, mmap.MAP_SHARED, fd) as address:
        syscalls.call("mincore", ctypes.c_void_p(address), ctypes.c_size_t(size), flags)
    return 2 * flags.raw.count(0) < len(flags)


def bypass(fd: int) -> bool:
    """Turn on direct reads, which must be aligned. False if the filesystem has none."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return False
    return True


def aligned_buffer(size: int) -> memoryview:
    """The buffer uses huge pages if it can: a direct read then needs far fewer segments."""
    huge = 2 << 20
    memory = mmap.mmap(-1, size + huge, flags=mmap.MAP_PRIVATE)
    start = -address_of(memoryview(memory)) % huge
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(memory)[start : start + size]


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
