"""The Linux calls that Python's standard library lacks."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t

_PR_SET_PDEATHSIG = 1
_SYS_OPENAT2 = 437
_PR_SET_NAME = 15
# On x86-64, and in the table that arm64 and newer architectures share.
_NUMBERS = {
    "fsopen": (430, 430),
    "fsconfig": (431, 431),
    "fsmount": (432, 432),
    "perf_event_open": (298, 241),
    "setresuid": (117, 147),
    "setresgid": (119, 149),
    "ioprio_set": (251, 30),
    "ioprio_get": (252, 31),
    "kcmp": (312, 272),
    "pidfd_getfd": (438, 438),
}
_TMPFS_MAGIC = 0x01021994
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_NO_SYMLINKS = 0x04
_RESOLVE_BENEATH = 0x08
_RESOLVE_IN_ROOT = 0x10


def call(name: str, *arguments: object) -> int:
    """Call a C library function that reports failure with -1 and errno."""
    result: int = getattr(_libc, name)(*arguments)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def numbered(name: str, *arguments: object) -> int:
    """Make a system call that the C library has no function for."""
    return call("syscall", _NUMBERS[name][os.uname().machine != "x86_64"], *arguments)


def ioctl(fd: int, request: int, argument: bytearray) -> None:
    """The kernel writes to `argument` in place, and other threads run meanwhile."""
    view = (ctypes.c_char * len(argument)).from_buffer(argument)
    call("ioctl", fd, ctypes.c_ulong(request), view)


def take_descriptor(pid: int, fd: int) -> int:
    """A duplicate of another process's descriptor. Both refer to one open file."""
    with closing(os.pidfd_open(pid)) as handle:
        try:
            return numbered("pidfd_getfd", handle, fd, 0)
        except OSError as error:
            if error.errno == errno.EBADF:
                raise FileNotFoundError(f"descriptor {fd} has been closed") from None
            raise


def name_process(name: str) -> None:
    """For `ps` and `top`, which show its first 15 bytes."""
    call("prctl", _PR_SET_NAME, name.encode())


def signal_when_parent_dies(number: int) -> None:
    """0 means no signal."""
    call("prctl", _PR_SET_PDEATHSIG, int(number))


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def open_beneath(root: int, path: str, flags: int, mode: int = 0) -> int:
    """Open a path under a folder that a pod can write to. No link is followed."""
    return _openat2(root, path, flags, mode, _RESOLVE_BENEATH | _RESOLVE_NO_SYMLINKS)


def open_in_root(root: int, path: str, flags: int, mode: int = 0) -> int:
    """Open a path as a process whose root is `root` would. No link leads out of it."""
    return _openat2(root, path, flags, mode, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)


def _openat2(root: int, path: str, flags: int, mode: int, resolve: int) -> int:
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, mode, resolve)
    name = os.fsencode(path)
    # The kernel answers EAGAIN if a rename or mount anywhere raced with a ".." in the path.
    for _ in range(100):
        fd: int = _libc.syscall(_SYS_OPENAT2, root, name, how, ctypes.c_size_t(len(how)))
        if fd >= 0:
            return fd
        if ctypes.get_errno() != errno.EAGAIN:
            break
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def make_node(folder: int, name: str, mode: int, device: int = 0) -> None:
    """Make a node with exactly this mode. A chmod afterwards could follow a pod's link."""
    umask = os.umask(0)
    try:
        os.mknod(name, mode, device, dir_fd=folder)
    finally:
        os.umask(umask)


def map_at(address: int, size: int, rights: int, flags: int, fd: int, offset: int = 0) -> int:
    """Python's own mmap cannot map at an address, or give the address of a read-only mapping."""
    place, length = ctypes.c_void_p(address), ctypes.c_size_t(size)
    return call("mmap", place, length, rights, flags, fd, ctypes.c_long(offset))


@contextmanager
def mapped(size: int, rights: int, flags: int, fd: int = -1, offset: int = 0) -> Iterator[int]:
    address = map_at(0, size, rights, flags, fd, offset)
    try:
        yield address
    finally:
        call("munmap", ctypes.c_void_p(address), ctypes.c_size_t(size))


def filesystem_type(path: str) -> int:
    """Its magic number."""
    status = ctypes.create_string_buffer(256)
    call("statfs", os.fsencode(path), status)
    return int(struct.unpack_from("l", status)[0]) & 0xFFFFFFFF


def is_in_ram(path: str) -> bool:
    return filesystem_type(path) == _TMPFS_MAGIC


def fallocate(fd: int, mode: int, offset: int, size: int) -> None:
    call("fallocate", fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size))


def through(fd: int) -> str:
    """A path to what `fd` refers to, for the calls that take no descriptor."""
    return f"/proc/self/fd/{fd}"


def is_own_namespace(kind: str, namespace: str) -> bool:
    return os.path.samefile(f"/proc/self/ns/{kind}", namespace)


@contextmanager
def inside(kind: str, namespace: str) -> Iterator[None]:
    """Move this thread alone into a namespace. Threads and sockets made meanwhile stay there."""
    with (
        closing(os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY)) as home,
        closing(os.open(namespace, os.O_RDONLY)) as away,
    ):
        call("setns", away, 0)
        try:
            yield
        finally:
            call("setns", home, 0)


@contextmanager
def short_path(path: str) -> Iterator[str]:
    """Another name for `path`, within the 107 bytes that a socket's address may have."""
    with closing(os.open(os.path.dirname(path), os.O_PATH)) as folder:
        yield f"{through(folder)}/{os.path.basename(path)}"
