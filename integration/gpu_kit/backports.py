"""What a Python lacks if it was built against old kernel headers, as that of conda-forge is."""

import os

from warmpod.linux import syscalls

_SYS_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1


def _pidfd_open(pid, flags=0):
    return syscalls.call("syscall", _SYS_PIDFD_OPEN, pid, flags)


def _memfd_create(name, flags=_MFD_CLOEXEC):
    return syscalls.call("memfd_create", os.fsencode(name), flags)


LACKING = {
    name: function
    for name, function in {"pidfd_open": _pidfd_open, "memfd_create": _memfd_create}.items()
    if not hasattr(os, name)
}


def apply():
    vars(os).update(LACKING)
