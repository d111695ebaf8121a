"""Notices a program that reads /proc/PID/stat, which holds a start time and CPU times."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from warmpod.linux import processes, procfs, syscalls
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

_CLOEXEC_NONBLOCK, _ADD_MOUNT, _OPEN, _AT_FDCWD = 0x3, 0x11, 0x20, -100
_EVENT = struct.Struct("IBBHQii")
_STAT = re.compile(r"/proc/\d+(/task/\d+)?/stat")
# Each event that is read costs an open. The first ones are those of the start-up.
_MOST_EVENTS = 1024


class ProcReads:
    """The kernel queues the events, up to its own limit, until they are asked for."""

    def __init__(self, init: int) -> None:
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
        self._fd = syscalls.call("fanotify_init", _CLOEXEC_NONBLOCK, flags)
        with (
            # Not every kernel lets /proc be watched.
            suppress(OSError),
            syscalls.closing(processes.root(init)) as root,
            syscalls.closing(syscalls.open_in_root(root, "/proc", os.O_PATH)) as proc,
        ):
            path, mask = syscalls.through(proc).encode(), ctypes.c_uint64(_OPEN)
            syscalls.call("fanotify_mark", self._fd, _ADD_MOUNT, mask, _AT_FDCWD, path)

    def finish(self, pids: list[int]) -> list[Finding]:
        with syscalls.closing(self._fd):
            readers = set(self._readers())
        what = "{} has read a process's start time or CPU time. Both begin anew at a restore."
        return [
            finding("process-times", what.format(procfs.named(p))) for p in pids if p in readers
        ]

    def _readers(self) -> Iterator[int]:
        for _ in range(_MOST_EVENTS):
            try:
                *_, fd, pid = _EVENT.unpack(os.read(self._fd, _EVENT.size))
            except BlockingIOError:
                return
            except OSError:
                # The file was of a process that has exited.
                continue
            if fd >= 0:
                with syscalls.closing(fd):
                    if _STAT.fullmatch(os.readlink(syscalls.through(fd))):
                        yield pid
