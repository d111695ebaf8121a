"""Count the system calls that a process and all its later children make."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from warmpod.linux import atomicfile, syscalls

_TYPE_TRACEPOINT, _INHERIT, _PERF_CLOEXEC = 2, 1 << 1, 1 << 3
# The first version of struct perf_event_attr.
_ATTRIBUTES = struct.Struct("IIQ24xQ16x")
_SET_FILTER = 0x40082406
_CLOEXEC, _CREATE = 1, 6


@contextmanager
def _tracefs() -> Iterator[int]:
    """A mount that is in no mount table, because not every node has one."""
    with syscalls.closing(syscalls.numbered("fsopen", b"tracefs", _CLOEXEC)) as context:
        syscalls.numbered("fsconfig", context, _CREATE, None, None, 0)
        with syscalls.closing(syscalls.numbered("fsmount", context, _CLOEXEC, 0)) as root:
            yield root


class Counter:
    """Raises OSError if the kernel has no tracepoint for that call."""

    def __init__(self, pid: int, call: str, condition: str = "") -> None:
        with _tracefs() as root:
            path = f"{syscalls.through(root)}/events/syscalls/sys_enter_{call}/id"
            number = int(atomicfile.read_text(path))
        attributes = _ATTRIBUTES.pack(_TYPE_TRACEPOINT, _ATTRIBUTES.size, number, _INHERIT)
        self._fd = syscalls.numbered("perf_event_open", attributes, pid, -1, -1, _PERF_CLOEXEC)
        if condition:
            fcntl.ioctl(self._fd, _SET_FILTER, condition.encode() + b"\0")

    def count(self) -> int:
        return int(struct.unpack("Q", os.read(self._fd, 8))[0])

    def close(self) -> None:
        os.close(self._fd)
