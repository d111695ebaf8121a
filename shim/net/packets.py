"""See copies of a pod's packets, and send one into the pod's stack once more."""

import ctypes
import socket
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from warmpod.shim.net import prober

SYN, ACK = 0x02, 0x10
# The marks of packets that are sent again. A tap does not see those.
RESENT = 0x77720000, 0x77730000

_ETH_ALL, _ETH_IP, _ETH_IPV6 = 0x0003, 0x0800, 0x86DD
_SO_ATTACH_FILTER, _SO_RCVBUFFORCE = 26, 33
_BUFFER = 8 << 20
# Of each packet, this many bytes are copied.
_HEAD = 4096
_UDP_HEADER = 8
_MOST_UNFILTERED = 200

# Classic BPF. A line is a label, or an opcode and its operand, with the labels to go to if true and
# if false.
_BYTE, _WORD, _HALF_AT_X, _BYTE_AT_X, _LENGTH = 0x30, 0x20, 0x48, 0x50, 0x80
_HEADER_LENGTH_TO_X, _SET_X, _ADD_X, _TO_X = 0xB1, 0x01, 0x0C, 0x07
_EQUALS, _EXCEEDS_X, _KEEP = 0x15, 0x2D, 0x06
_AND, _SHIFT_LEFT, _SHIFT_RIGHT = 0x54, 0x64, 0x74
_PROTOCOL, _MARK = 0xFFFFF000, 0xFFFFF014
# Drops what was sent again, and goes to "udp" or "tcp" with the offset of that header in X.
_BY_PROTOCOL = (
    (_WORD, _MARK),
    *((_EQUALS, own, "drop", "") for own in RESENT),
    (_WORD, _PROTOCOL),
    (_EQUALS, _ETH_IP, "", "v6"),
    (_BYTE, 9),
    (_HEADER_LENGTH_TO_X, 0),
    (_EQUALS, socket.IPPROTO_TCP, "tcp", "other"),
    "v6",
    (_EQUALS, _ETH_IPV6, "", "drop"),
    (_BYTE, 6),
    (_SET_X, 40),
    (_EQUALS, socket.IPPROTO_TCP, "tcp", "other"),
    "other",
    (_EQUALS, socket.IPPROTO_UDP, "udp", "drop"),
    "tcp",
)
_TO_PAYLOAD = ((_BYTE_AT_X, 12), (_SHIFT_RIGHT, 4), (_SHIFT_LEFT, 2), (_ADD_X, 0), (_TO_X, 0))


# Filters. The first takes the packets that open a TCP connection. The second also takes all data.
_IF_OPENING = ((_BYTE_AT_X, 13), (_AND, SYN | ACK), (_EQUALS, SYN, "keep", ""))
OPENINGS = (*_IF_OPENING, "udp", (_KEEP, 0))
DATA = (
    *_IF_OPENING,
    *_TO_PAYLOAD,
    (_LENGTH, 0),
    (_EXCEEDS_X, 0, "keep", "drop"),
    "udp",
    (_KEEP, _HEAD),
)


def beginning_with(openings: Collection[bytes]) -> Sequence[Any]:
    """A filter for TCP data that begins with one of these pairs of bytes."""
    wanted = [(_EQUALS, int.from_bytes(opening, "big"), "keep", "") for opening in openings]
    # A load past a packet's end drops it.
    unless_ours = (_WORD, _MARK), (_EQUALS, prober.MARK, "drop", "")
    return (*unless_ours, *_TO_PAYLOAD, (_HALF_AT_X, 0), *wanted, "udp", (_KEEP, 0))


class Packet(NamedTuple):
    source: bytes
    source_port: int
    target: bytes
    target_port: int
    # The start of the data, and the length of all of it.
    payload: bytes = b""
    size: int = 0
    flags: int = 0
    is_udp: bool = False
    # The IP header, and the TCP header.
    headers: tuple[bytes, bytes] = b"", b""

    @property
    def is_opening(self) -> bool:
        return self.flags & (SYN | ACK) == SYN


def parse(data: bytes) -> Packet:
    if data[0] >> 4 == 4:
        start, length = (data[0] & 15) * 4, int.from_bytes(data[2:4], "big")
        protocol, source, target = data[9], data[12:16], data[16:20]
    else:
        start, length = 40, int.from_bytes(data[4:6], "big")
        protocol, source, target, length = data[6], data[8:24], data[24:40], length and length + 40
    from_port, to_port = struct.unpack_from("!HH", data, start)
    is_udp = protocol == socket.IPPROTO_UDP
    if is_udp:
        end, flags = start + _UDP_HEADER, 0
    else:
        offset, flags = struct.unpack_from("BB", data, start + 12)
        end = start + (offset >> 4) * 4
    # A packet above 64 KiB states no length.
    length = length or len(data)
    ends, headers = (source, from_port, target, to_port), (data[:start], data[start:end])
    return Packet(*ends, data[end:length], length - end, flags, is_udp, headers)


def with_checksum(packet: Packet) -> bytes:
    """Between two interfaces of one machine, nobody has filled it in."""
    (ip, tcp), size = packet.headers, len(packet.headers[1]) + len(packet.payload)
    covered = packet.source + packet.target + tcp[:16] + tcp[18:] + packet.payload + bytes(size % 2)
    total = int.from_bytes(covered, "big") + socket.IPPROTO_TCP + size
    return ip + tcp[:16] + (-total % 0xFFFF).to_bytes(2, "big") + tcp[18:] + packet.payload


class Tap:
    """Make it in the pod's network namespace. No packet waits for it."""

    def __init__(self, wanted: Sequence[Any]) -> None:
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_ALL))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER)
        self._socket.setblocking(False)
        lines = (*_BY_PROTOCOL, *wanted, "keep", (_KEEP, _HEAD), "drop", (_KEEP, 0))
        code = ctypes.create_string_buffer(_assembled(lines))
        program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        # Some may have come before the filter did.
        with suppress(BlockingIOError):
            for _ in range(_MOST_UNFILTERED):
                self._socket.recv(1)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def waiting(self, most: int) -> Iterator[Packet]:
        with suppress(BlockingIOError):
            for _ in range(most):
                data = self._socket.recv(_HEAD)
                # Anyone can send a packet that is cut short.
                with suppress(struct.error, IndexError):
                    yield parse(data)

    def send_again(self, packet: Packet, mark: int) -> None:
        """TCP ignores a duplicate. If this fails, the client's own retransmission gets through."""
        family = socket.AF_INET if len(packet.target) == 4 else socket.AF_INET6
        with suppress(OSError), socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            address = socket.inet_ntop(family, packet.target), 0
            raw.sendto(with_checksum(packet), socket.MSG_DONTWAIT, address)


def _assembled(lines: Sequence[Any]) -> bytes:
    places, program = {}, list[Any]()
    for line in lines:
        if isinstance(line, str):
            places[line] = len(program)
        else:
            program.append((*line, "", "")[:4])
    return b"".join(
        struct.pack("HBBI", code, *(places.get(str(to), at) - at for to in (yes, no)), operand)
        for at, (code, operand, yes, no) in enumerate(program, start=1)
    )
