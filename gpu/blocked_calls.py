"""Tell when a thread waits in a CUDA call because its process is off the GPU.

The driver does not say. But such a thread sleeps in a system call that libcuda has made, so one
of the return addresses at the top of its stack lies in that library. A false alarm costs a wake.
"""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from warmpod.linux import atomicfile, procfs, syscalls

# Enough for the C library's own frames.
_TOP_OF_STACK = 512
_LIBCUDA = re.compile(r"/libcuda\.so[^/]*$")


class _BlockedThread(NamedTuple):
    thread: int
    call: int
    first_argument: int
    stack: int


class BlockedCalls:
    """Make it before the processes are locked. The waits that they are in then never count."""

    def __init__(self, pids: tuple[int, ...]) -> None:
        self._code = {pid: _libcudas_code(pid) for pid in pids}
        self._before = {wait for pid in pids for wait in _waits(pid)}

    def find(self) -> int:
        """The pid of a process that is blocked, or 0."""
        for pid, code in self._code.items():
            if any(_is_in(code, pid, wait.stack) for wait in _waits(pid) - self._before):
                return pid
        return 0


def _libcudas_code(pid: int) -> list[range]:
    return [
        range(mapping.start, mapping.end)
        for mapping in procfs.mappings(pid)
        if "x" in mapping.rights and _LIBCUDA.search(mapping.path)
    ]


def _waits(pid: int) -> set[_BlockedThread]:
    found = set()
    for thread in procfs.threads(pid):
        # A thread may exit at any time.
        with suppress(*procfs.GONE):
            call = procfs.system_call(thread)
            # The driver's own threads have names that begin so.
            if call and not _name(pid, thread).startswith("cuda"):
                found.add(_BlockedThread(thread, call.number, call.arguments[0], call.stack))
    return found


def _name(pid: int, thread: int) -> str:
    return atomicfile.read_text(f"/proc/{pid}/task/{thread}/comm") if thread != pid else ""


def _is_in(code: list[range], pid: int, stack: int) -> bool:
    # The thread may have exited, or its stack may have been dropped. Either way it is not blocked.
    with suppress(OSError), syscalls.closing(os.open(f"/proc/{pid}/mem", os.O_RDONLY)) as memory:
        top = os.pread(memory, _TOP_OF_STACK, stack)
        words = memoryview(top[: len(top) // 8 * 8]).cast("Q")
        return any(word in span for word in words for span in code)
    return False
