"""Read and write the memory of a stopped process."""

import errno
import mmap
import os
import select
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import addressof, c_size_t, create_string_buffer

from warmpod.linux import atomicfile, syscalls
from warmpod.linux.syscalls import closing
from warmpod.snapshot.memory_map import Range

_SYS_PROCESS_MADVISE = 440
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10
_MAX_VECTORS = 1024
_THP = "/sys/kernel/mm/transparent_hugepage"
# Shared memory gets huge pages only where an address and its offset are aligned alike.
_ALIGNMENT = 512 << 20


def huge_page_size() -> int:
    """The size is 0 if the node has no huge pages, or its operator has turned them off."""
    with suppress(OSError):
        if "[never]" not in atomicfile.read_text(f"{_THP}/enabled"):
            return int(atomicfile.read_text(f"{_THP}/hpage_pmd_size"))
    return 0


class Target:
    """What a write allocates is charged to the cgroup of the process whose mapping it is."""

    def __init__(self, pid: int, handle: int, base: int = 0) -> None:
        self._pid, self._handle, self._base = pid, handle, base
        self._exits = select.poll()
        self._exits.register(handle, select.POLLIN)

    def write(self, source: int, ranges: Sequence[Range]) -> None:
        """`source` is the address of as many bytes as the ranges hold."""
        for first in range(0, len(ranges), _MAX_VECTORS):
            source += self._copy("process_vm_writev", source, ranges[first : first + _MAX_VECTORS])

    def read(self, into: int, ranges: Sequence[Range]) -> int:
        return self._copy("process_vm_readv", into, ranges)

    def _copy(self, call: str, own: int, ranges: Sequence[Range]) -> int:
        # The call takes a number, which another process could have by now.
        if self._exits.poll(0):
            raise ProcessLookupError(errno.ESRCH, "the process has exited")
        size = sum(length for _, length in ranges)
        here, there = _vectors([(own, size)], 0), _vectors(ranges, self._base)
        if syscalls.call(call, self._pid, *here, *there, c_size_t(0)) != size:
            raise OSError(errno.EFAULT, f"{call} copied only a part")
        return size

    def make_huge(self, blocks: Sequence[Range]) -> bool:
        """Unlike MADV_HUGEPAGE, a collapse leaves no mark on the mapping, and does not split it.

        Returns False if it is not worth trying again.
        """
        # The kernel collapses only a block that has a page.
        self.touch([start for start, _ in blocks])
        return self.collapse(blocks)

    def collapse(self, blocks: Sequence[Range]) -> bool:
        """The blocks keep their content."""
        vectors = _vectors(blocks, self._base)
        try:
            syscalls.call(
                "syscall", _SYS_PROCESS_MADVISE, self._handle, *vectors, _MADV_COLLAPSE, 0
            )
        except OSError as error:
            # These concern one mapping or one moment. Small pages serve as well.
            return error.errno in (errno.EAGAIN, errno.EINVAL)
        return True

    def fault_in(self, blocks: Sequence[Range]) -> None:
        """Give each small page its memory. No other process can do that with madvise."""
        self.touch(
            [at for start, size in blocks for at in range(start, start + size, mmap.PAGESIZE)]
        )

    def touch(self, addresses: Sequence[int]) -> None:
        zeros = create_string_buffer(len(addresses))
        self.write(addressof(zeros), [(address, 1) for address in addresses])


@contextmanager
def opened(pid: int, shared: str = "") -> Iterator[Target]:
    """The process's own memory, or an object that it holds, mapped into this one."""
    if not shared:
        with closing(os.pidfd_open(pid)) as handle:
            yield Target(pid, handle)
        return
    with (
        closing(os.open(_path(pid, shared), os.O_RDWR)) as fd,
        closing(os.pidfd_open(os.getpid())) as handle,
    ):
        size, flags = os.fstat(fd).st_size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        with syscalls.mapped(size + _ALIGNMENT, 0, flags) as room:
            base, rights = room + -room % _ALIGNMENT, mmap.PROT_READ | mmap.PROT_WRITE
            syscalls.map_at(base, size, rights, mmap.MAP_SHARED | _MAP_FIXED, fd)
            yield Target(os.getpid(), handle, base)


def _path(pid: int, shared: str) -> str:
    kind, _, number = shared.partition("/")
    if kind == "fd":
        return f"/proc/{pid}/fd/{int(number)}"
    # Mappings that touch may have merged, and then have another name.
    for name in os.listdir(f"/proc/{pid}/map_files"):
        start, end = (int(part, 16) for part in name.split("-"))
        if start <= int(number) < end:
            return f"/proc/{pid}/map_files/{name}"
    raise FileNotFoundError(f"nothing is mapped at {int(number):#x}")


def _vectors(ranges: Sequence[Range], base: int) -> tuple[bytes, c_size_t]:
    packed = (struct.pack("NN", base + start, length) for start, length in ranges)
    return b"".join(packed), c_size_t(len(ranges))
