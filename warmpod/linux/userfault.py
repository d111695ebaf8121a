"""userfaultfd for another process: its threads wait at a missing page until we supply it."""

import errno
import fcntl
import mmap
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from enum import IntEnum
from typing import NamedTuple

from warmpod.linux import syscalls
from warmpod.linux.ptrace import CallInProcess

DEVICE = "/dev/userfaultfd"

_PAGE = mmap.PAGESIZE
_NEW, API, REGISTER = 0xAA00, 0xC018AA3F, 0xC020AA00
_WAKE, _COPY, _ZERO_PAGE = 0x8010AA02, 0xC028AA03, 0xC020AA04
VERSION, MISSING_PAGES = 0xAA, 1
# The events for fork, mremap, madvise and munmap.
_FEATURES = 1 << 1 | 1 << 2 | 1 << 3 | 1 << 6
_DO_NOT_WAKE = 1
_MESSAGE = struct.Struct("B7xQQQ")
# System calls of x86-64.
CLOSE, MMAP, MUNMAP, IOCTL, _RECVMSG, _SOCKETPAIR = 3, 9, 11, 16, 47, 53
_MSGHDR = struct.Struct("8x8x8x8xQQ8x")
_DESCRIPTOR_MESSAGE = struct.Struct("Qiii4x")


class MessageKind(IntEnum):
    FAULT = 0x12
    FORK = 0x13
    REMAP = 0x14
    DISCARD = 0x15
    UNMAP = 0x16


class Message(NamedTuple):
    """FAULT: flags and address. FORK: the child's userfaultfd. REMAP: from, to and length.

    DISCARD and UNMAP: start and end.
    """

    kind: int
    first: int
    second: int
    third: int


def create(pid: int, call: CallInProcess) -> int:
    """A userfaultfd for a held process, which is left with no descriptor of it.

    The kernel ties one to the memory of whoever makes it, and a container may not make the kind
    that also catches faults inside system calls. So the process is lent the device for one call.
    """
    with ExitStack() as undo:
        rights, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        page = call(MMAP, 0, _PAGE, rights, private, -1, 0)
        undo.callback(call, MUNMAP, page, _PAGE)
        device = _lend_device(pid, call, page, undo)
        theirs = call(IOCTL, device, _NEW, os.O_CLOEXEC | os.O_NONBLOCK)
        undo.callback(call, CLOSE, theirs)
        ours = syscalls.take_descriptor(pid, theirs)
    fcntl.ioctl(ours, API, bytearray(struct.pack("QQQ", VERSION, _FEATURES, 0)))
    return ours


def _lend_device(pid: int, call: CallInProcess, page: int, undo: ExitStack) -> int:
    """Returns the process's descriptor of the device. `page` is scratch memory in that process."""
    memory = undo.enter_context(syscalls.closing(os.open(f"/proc/{pid}/mem", os.O_RDWR)))
    call(_SOCKETPAIR, socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_CLOEXEC, 0, page)
    sender, receiver = struct.unpack("ii", os.pread(memory, 8, page))
    undo.callback(call, CLOSE, sender)
    undo.callback(call, CLOSE, receiver)
    with (
        socket.socket(fileno=syscalls.take_descriptor(pid, sender)) as line,
        syscalls.closing(os.open(DEVICE, os.O_RDONLY)) as device,
    ):
        socket.send_fds(line, [b""], [device])
    control = page + _MSGHDR.size
    os.pwrite(memory, _MSGHDR.pack(control, _DESCRIPTOR_MESSAGE.size), page)
    call(_RECVMSG, receiver, page, socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)
    length, _, _, lent = _DESCRIPTOR_MESSAGE.unpack(
        os.pread(memory, _DESCRIPTOR_MESSAGE.size, control)
    )
    if not length:
        raise OSError(errno.EMFILE, "the process could not be given a descriptor")
    undo.callback(call, CLOSE, lent)
    return int(lent)


def register(fd: int, start: int, end: int) -> None:
    request = struct.pack("QQQQ", start, end - start, MISSING_PAGES, 0)
    fcntl.ioctl(fd, REGISTER, bytearray(request))


def messages(fd: int) -> Iterator[Message]:
    with suppress(BlockingIOError):
        yield from map(Message._make, _MESSAGE.iter_unpack(os.read(fd, 64 * _MESSAGE.size)))


def copy(fd: int, source: int, start: int, end: int) -> int:
    """Supply missing pages. Returns how many bytes from `start` are now in place.

    That is 0 while the process changes its mappings. Read its messages, and try again.
    Raises ProcessLookupError if the memory is gone. A thread that waits still needs `wake`.
    """
    request = bytearray(struct.pack("QQQQq", start, source, end - start, _DO_NOT_WAKE, 0))
    try:
        # fcntl.ioctl would not pass the count back with an error.
        syscalls.ioctl(fd, _COPY, request)
    except FileExistsError:
        return _PAGE
    except BlockingIOError:
        return max(0, int(struct.unpack("32xq", request)[0]))
    except FileNotFoundError:
        # One call covers one mapping, and mprotect may have split this one.
        half = (end - start) // _PAGE // 2 * _PAGE
        return copy(fd, source, start, start + half) if half else 0
    return end - start


def zero(fd: int, page: int) -> None:
    # The page may be there by now, or the mappings may be changing. `wake` settles both.
    with suppress(FileExistsError, BlockingIOError, FileNotFoundError):
        syscalls.ioctl(fd, _ZERO_PAGE, bytearray(struct.pack("QQQq", page, _PAGE, 0, 0)))


def wake(fd: int, page: int) -> None:
    """A thread whose page is still missing faults again."""
    syscalls.ioctl(fd, _WAKE, bytearray(struct.pack("QQ", page, _PAGE)))
