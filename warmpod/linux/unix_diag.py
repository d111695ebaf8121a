"""Ask the kernel about the Unix sockets of this thread's network namespace."""

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _BY_FAMILY, _ERROR, _DONE, _DUMP_REQUEST = 4, 20, 2, 3, 0x301
_PEER, _CALLERS, _QUEUES = 2, 3, 4
_HEADER, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("HH")
_REQUEST, _ANSWER = struct.Struct("BBHIII8x"), struct.Struct("xBxxI8x")


class UnixSocket(NamedTuple):
    kind: int
    # Inodes. The peer is 0 until it has been accepted, and a caller is 0 once it has closed.
    peer: int
    callers: tuple[int, ...]
    unsent: int


def sockets() -> dict[int, UnixSocket]:
    """By inode."""
    found = {}
    for message in _answers():
        kind, inode = _ANSWER.unpack_from(message)
        fields = {
            head[1]: tuple(memoryview(body).cast("I"))
            for head, body in _records(message[_ANSWER.size :], _ATTRIBUTE)
            if head[1] in (_PEER, _CALLERS, _QUEUES)
        }
        peer, unsent = fields.get(_PEER, (0,))[0], fields[_QUEUES][1]
        found[inode] = UnixSocket(kind, peer, fields.get(_CALLERS, ()), unsent)
    return found


def _answers() -> Iterator[bytes]:
    shown = 1 << _PEER | 1 << _CALLERS | 1 << _QUEUES
    request = _REQUEST.pack(socket.AF_UNIX, 0, 0, 0xFFFFFFFF, 0, shown)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as line:
        size = _HEADER.size + _REQUEST.size
        line.send(_HEADER.pack(size, _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            for head, body in _records(line.recv(1 << 16), _HEADER):
                if head[1] not in (_DONE, _ERROR):
                    yield body
                elif code := -struct.unpack_from("i", body)[0]:
                    raise OSError(code, f"unix_diag: {os.strerror(code)}")
                else:
                    return


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[tuple[int, ...], bytes]]:
    """Messages and attributes both begin with their length, and are padded to four bytes."""
    at = 0
    while at < len(data):
        head = header.unpack_from(data, at)
        yield head, data[at + header.size : at + head[0]]
        at += -(-head[0] // 4) * 4
