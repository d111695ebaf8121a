"""Write to the memory of a stopped process. What that allocates is charged to its own cgroup."""

import errno
import os
import select
import struct
from collections.abc import Sequence
from contextlib import suppress
from ctypes import addressof, c_size_t, create_string_buffer

from warmpod import records, syscalls
from warmpod.memory_map import Range

_SYS_PROCESS_MADVISE = 440
_MADV_COLLAPSE = 25
_THP = "/sys/kernel/mm/transparent_hugepage"


def huge_page_size() -> int:
    """0 where the node has none, or its operator has turned them off."""
    with suppress(OSError):
        if "[never]" not in records.read_text(f"{_THP}/enabled"):
            return int(records.read_text(f"{_THP}/hpage_pmd_size"))
    return 0


class Process:
    def __init__(self, pid: int) -> None:
        self._pid, self._handle = pid, os.pidfd_open(pid)

    def close(self) -> None:
        os.close(self._handle)

    def write(self, source: int, ranges: Sequence[Range]) -> None:
        """`source` is the address of as many bytes as the ranges hold."""
        # The call takes a number, which another process could have by now.
        exits = select.poll()
        exits.register(self._handle, select.POLLIN)
        if exits.poll(0):
            raise ProcessLookupError(errno.ESRCH, "the process has exited")
        size = sum(length for _, length in ranges)
        here, there = _vectors([(source, size)]), _vectors(ranges)
        if syscalls.call("process_vm_writev", self._pid, *here, *there, c_size_t(0)) != size:
            raise OSError(errno.EFAULT, "process_vm_writev wrote only a part")

    def make_huge(self, blocks: Sequence[Range], size: int) -> bool:
        """Unlike MADV_HUGEPAGE, a collapse leaves no mark on the mapping, and does not split it.

        False if it is not worth trying again.
        """
        # The kernel collapses only a block that has a page.
        firsts = [(at, 1) for start, length in blocks for at in range(start, start + length, size)]
        zeros = create_string_buffer(len(firsts))
        self.write(addressof(zeros), firsts)
        try:
            vectors = _vectors(blocks)
            syscalls.call(
                "syscall", _SYS_PROCESS_MADVISE, self._handle, *vectors, _MADV_COLLAPSE, 0
            )
        except OSError as error:
            # These concern one mapping or one moment. Small pages serve as well.
            return error.errno in (errno.EAGAIN, errno.EINVAL)
        return True


def _vectors(ranges: Sequence[Range]) -> tuple[bytes, c_size_t]:
    return b"".join(struct.pack("NN", *item) for item in ranges), c_size_t(len(ranges))
