"""The namespaces and mounts that keep a run from changing the machine."""

import ctypes
import fcntl
import os
import socket
import stat
import struct
from contextlib import ExitStack
from pathlib import Path

from warmpod.linux import syscalls

NAMESPACES = {"mnt": 0x20000, "cgroup": 0x2000000, "uts": 0x4000000, "ipc": 0x8000000}
NAMESPACES["net"] = 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9)}


def unshare(kind):
    syscalls.call("unshare", NAMESPACES[kind])
    if kind == "mnt":
        _mount("none", "/", "", _RECURSIVE | _PRIVATE)
    if kind == "net":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _mount(source, target, kind, flags, options=""):
    names = map(os.fsencode, (source, target, kind))
    try:
        syscalls.call("mount", *names, ctypes.c_ulong(flags), os.fsencode(options))
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror} ({kind or source} on {target})") from None


def mount(kind, target, options=""):
    Path(target).mkdir(parents=True, exist_ok=True)
    _mount(kind, target, kind, 0, options)


def bind(source, target):
    if os.path.isdir(source):
        Path(target).mkdir(exist_ok=True)
    elif not os.path.exists(target):
        Path(target).touch()
    _mount(source, target, "", _BIND | _RECURSIVE)


def cover(folder, keep):
    """Put an empty tmpfs on it. `keep` maps names in the new one to what they are to show."""
    with ExitStack() as stack:
        opened = {
            name: stack.enter_context(syscalls.closing(os.open(path, os.O_PATH)))
            for name, path in keep.items()
        }
        # Not a share of the RAM, which a virtual machine may get only as it is needed.
        mount("tmpfs", folder, "mode=755,size=1024g")
        for name, fd in opened.items():
            bind(syscalls.through(fd), Path(folder, name))


def own_run(wanted, keeps_driver):
    """The driver may have its files or its daemon's socket in /run, and `wanted` may lie there."""
    entries = [entry for entry in Path("/run").iterdir() if entry.exists()]
    keep = {
        entry.name: entry
        for entry in entries
        if (keeps_driver and entry.name.startswith("nvidia"))
        or any(path.is_relative_to(entry) for path in wanted)
    }
    cover("/run", keep)


def own_dev(wanted):
    needs_shm = any(path.is_relative_to("/dev/shm") for path in wanted)
    cover("/dev", {"shm": "/dev/shm"} if needs_shm else {})
    if not needs_shm:
        mount("tmpfs", "/dev/shm")
    # CRIU looks at every devpts in the mount table, even one that is covered.
    mount("devpts", "/dev/pts", "newinstance,ptmxmode=666")
    os.symlink("pts/ptmx", "/dev/ptmx")
    for name, number in _DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*number))
        os.chmod(f"/dev/{name}", 0o666)
    os.symlink("/proc/self/fd", "/dev/fd")
