"""Reading past the page cache, and asking what is in it."""

import ctypes
import fcntl
import mmap
import os
import signal
from contextlib import suppress

from warmpod.linux import atomicfile, syscalls

# Enough for the logical block size of any device.
ALIGNMENT = 4096
# One type for every view, because ctypes makes a class for each length.
_Window = ctypes.c_char * (1 << 30)


def available_memory() -> int:
    return int(atomicfile.read_text("/proc/meminfo").partition("MemAvailable:")[2].split()[0]) << 10


def cached_share(fd: int) -> float:
    size = os.fstat(fd).st_size
    flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    with syscalls.mapped(size, mmap.PROT_READ, mmap.MAP_SHARED, fd) as address:
        syscalls.call("mincore", ctypes.c_void_p(address), ctypes.c_size_t(size), flags)
    return 1 - flags.raw.count(0) / len(flags)


def keep_writers_out(fd: int) -> bool:
    """Take a lease, which makes whoever opens the file for writing wait until `fd` is closed.

    False if somebody has it open for writing already, or the filesystem has no leases.
    """
    try:
        # The kernel announces such a writer with a signal. This one is ignored by default.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def bypass(fd: int) -> bool:
    """Turn on direct reads, which must be aligned. False if the filesystem has none."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return False
    return True


def use(fd: int) -> None:
    """Turn direct reads off again."""
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)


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


def view_at(address: int, size: int) -> memoryview:
    """Up to 1 GiB of this process's memory."""
    return memoryview(_Window.from_address(address)).cast("B")[:size]
