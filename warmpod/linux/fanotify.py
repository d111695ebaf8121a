"""Events for the files that are opened through a container's own mounts, and through no other."""

import ctypes
import os
import struct

from warmpod.linux import processes, syscalls

ACCESS, MODIFY, CLOSE_WRITE, CLOSE_NOWRITE, OPEN = 0x1, 0x2, 0x8, 0x10, 0x20
ON_FOLDERS = 0x40000000
UNLIMITED_QUEUE = 0x10

_CLOEXEC_NONBLOCK, _ADD_MOUNT, _AT_FDCWD = 0x3, 0x11, -100
_EVENT = struct.Struct("8xQii")


def new_group(options: int = 0) -> int:
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
    return syscalls.call("fanotify_init", _CLOEXEC_NONBLOCK | options, flags)


def mark(group: int, init: int, mount: str, events: int) -> None:
    with (
        syscalls.closing(processes.root(init)) as root,
        syscalls.closing(syscalls.open_in_root(root, mount, os.O_PATH)) as place,
    ):
        path = syscalls.through(place).encode()
        syscalls.call("fanotify_mark", group, _ADD_MOUNT, ctypes.c_uint64(events), _AT_FDCWD, path)


def read(group: int, most: int) -> list[tuple[int, int, int]]:
    """Each event's mask, a descriptor to close, and a pid. Raises BlockingIOError if none waits."""
    return list(_EVENT.iter_unpack(os.read(group, _EVENT.size * most)))
