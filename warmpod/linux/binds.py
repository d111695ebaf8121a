"""Bind mounts that nothing outside the namespace that gets them will notice."""

import ctypes
import os
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from warmpod.linux.parallel import Background
from warmpod.linux.syscalls import call, closing

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
_CLONE_TREE, _EMPTY_PATH, _BOTH_EMPTY = 0x1, 0x1000, 0x44
_RECURSIVE, _PRIVATE, _SLAVE = 1 << 14, 1 << 18, 1 << 19
# The OCI options that also apply to the mounts below a bind mount.
_INHERITED = {"rro": 0x1, "rnosuid": 0x2, "rnodev": 0x4, "rnoexec": 0x8}


@contextmanager
def isolated() -> Iterator[None]:
    """Move this thread into a copy of its mount namespace, from which nothing propagates back.

    The processes that it starts meanwhile stay there. It must start no thread.
    """
    with (
        closing(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)) as home,
        closing(os.open(".", os.O_PATH)) as folder,
    ):
        try:
            call("unshare", _CLONE_NEWNS)
            call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None)
            yield
        finally:
            call("setns", home, _CLONE_NEWNS)
            os.fchdir(folder)


def bind(source: int, target: int, options: Collection[str], namespace: str = "") -> None:
    """Mount `source` on `target`, which may be in another mount namespace."""
    flags = _CLONE_TREE | _EMPTY_PATH | os.O_CLOEXEC
    with closing(call("syscall", _OPEN_TREE, source, b"", flags)) as copy:
        inherited = sum(bit for name, bit in _INHERITED.items() if name in options)
        wanted = struct.pack("4Q", inherited, 0, _SLAVE if "rslave" in options else _PRIVATE, 0)
        size = ctypes.c_size_t(len(wanted))
        call("syscall", _MOUNT_SETATTR, copy, b"", _EMPTY_PATH, wanted, size)

        def attach() -> None:
            call("syscall", _MOVE_MOUNT, copy, b"", target, b"", _BOTH_EMPTY)

        def attach_there() -> None:
            call("unshare", _CLONE_FS)
            with closing(os.open(namespace, os.O_RDONLY)) as there:
                call("setns", there, _CLONE_NEWNS)
            attach()

        if namespace:
            Background(attach_there).result()
        else:
            attach()
