"""The TCP and UDP sockets of a process's network namespace."""

import ipaddress
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from warmpod.linux import atomicfile

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
Endpoint = tuple[IpAddress, int]

# A UDP socket without a peer is in the state CLOSE.
ESTABLISHED, SYN_SENT, CLOSE, CLOSE_WAIT, LISTEN = 1, 2, 7, 8, 10
_SO_PEERNAME = 28


class SocketRow(NamedTuple):
    near_port: int
    far_port: int
    state: int
    unread: int
    # 0 if no process holds it.
    inode: int
    # Left as the kernel prints it, because a table may have 100,000 rows.
    far_words: str

    @property
    def far_address(self) -> IpAddress:
        words = self.far_words
        return address_of([int(words[at : at + 8], 16) for at in range(0, len(words), 8)])


def rows(pid: int, protocol: str) -> Iterator[SocketRow]:
    for table in (protocol, f"{protocol}6"):
        # A node may have no IPv6.
        with suppress(FileNotFoundError):
            for line in atomicfile.read_text(f"/proc/{pid}/net/{table}").splitlines()[1:]:
                _, near, far, state, queues, _, _, _, _, inode, *_ = line.split()
                ports = int(near[-4:], 16), int(far[-4:], 16)
                yield SocketRow(*ports, int(state, 16), int(queues[-8:], 16), int(inode), far[:-5])


def far_end(line: socket.socket) -> Endpoint:
    """Unlike getpeername, this answers while a connection is being made, and after it has ended."""
    layout = "!2xH4s8x" if line.family == socket.AF_INET else "!2xH4x16s4x"
    name = line.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, struct.calcsize(layout))
    port, address = struct.unpack(layout, name)
    return plain(ipaddress.ip_address(address)), port


def address_of(words: Sequence[int]) -> IpAddress:
    """From the 32-bit words in which the kernel keeps it."""
    return plain(ipaddress.ip_address(struct.pack(f"{len(words)}I", *words)))


def plain(address: IpAddress) -> IpAddress:
    return getattr(address, "ipv4_mapped", None) or address
