"""See copies of a pod's TCP packets, and send one into the pod's stack once more."""

import ctypes
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from warmpod.shim.net import prober

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
# The marks of packets that are sent again: to the container, or to the probe responder.
PASSED, PROBE = 0x77720000, 0x77730000

_ETH_ALL, _ETH_IP, _ETH_IPV6 = 0x0003, 0x0800, 0x86DD
_SO_ATTACH_FILTER, _SO_RCVBUFFORCE, _SO_SNDBUFFORCE = 26, 33, 32
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_BUFFER, _LARGEST = 8 << 20, 1 << 19
# A jump in a filter goes at most 255 instructions.
_MAX_PORTS = 100
_HEAD = 4096
_TCP = struct.Struct("!HHI4xBB")

# Classic BPF. A line is a label, or an opcode and its operand, with the labels to go to if true and
# if false.
_BYTE, _WORD, _HALF_AT_X, _BYTE_AT_X, _LENGTH = 0x30, 0x20, 0x48, 0x50, 0x80
_HEADER_LENGTH_TO_X, _SET_X, _ADD_X, _TO_X = 0xB1, 0x01, 0x0C, 0x07
_EQUALS, _HAS_BITS, _EXCEEDS_X, _KEEP, _SHIFT_LEFT, _SHIFT_RIGHT = (
    0x15,
    0x45,
    0x2D,
    0x06,
    0x64,
    0x74,
)
_PROTOCOL, _MARK = 0xFFFFF000, 0xFFFFF014
# Drops all but TCP packets that are not ours, and leaves the offset of the TCP header in X.
_TO_TCP = (
    (_WORD, _MARK),
    *((_EQUALS, own, "drop", "") for own in (prober.MARK, PASSED, PROBE)),
    *((_WORD, _PROTOCOL), (_EQUALS, _ETH_IP, "", "v6")),
    *((_BYTE, 9), (_HEADER_LENGTH_TO_X, 0), (_EQUALS, socket.IPPROTO_TCP, "tcp", "drop")),
    *("v6", (_EQUALS, _ETH_IPV6, "", "drop")),
    *((_BYTE, 6), (_SET_X, 40), (_EQUALS, socket.IPPROTO_TCP, "tcp", "drop")),
    "tcp",
)
_TO_PAYLOAD = ((_BYTE_AT_X, 12), (_SHIFT_RIGHT, 4), (_SHIFT_LEFT, 2), (_ADD_X, 0), (_TO_X, 0))


class Packet(NamedTuple):
    source: bytes
    source_port: int
    target: bytes
    target_port: int
    sequence: int
    flags: int
    payload: bytes
    # The IP header, and the TCP header.
    headers: tuple[bytes, bytes]

    @property
    def is_opening(self) -> bool:
        return self.flags & (SYN | ACK) == SYN


def parse(data: bytes) -> Packet:
    if data[0] >> 4 == 4:
        start, length = (data[0] & 15) * 4, int.from_bytes(data[2:4], "big")
        source, target = data[12:16], data[16:20]
    else:
        start, length = 40, int.from_bytes(data[4:6], "big")
        source, target, length = data[8:24], data[24:40], length and length + 40
    from_port, to_port, sequence, offset, flags = _TCP.unpack_from(data, start)
    end = start + (offset >> 4) * 4
    # A packet above 64 KiB states no length.
    payload, headers = data[end : length or None], (data[:start], data[start:end])
    return Packet(source, from_port, target, to_port, sequence, flags, payload, headers)


def with_checksum(packet: Packet) -> bytes:
    """Between two interfaces of one machine, nobody has filled it in."""
    (ip, tcp), size = packet.headers, len(packet.headers[1]) + len(packet.payload)
    covered = packet.source + packet.target + tcp[:16] + tcp[18:] + packet.payload + bytes(size % 2)
    total = int.from_bytes(covered, "big") + socket.IPPROTO_TCP + size
    return ip + tcp[:16] + (-total % 0xFFFF).to_bytes(2, "big") + tcp[18:] + packet.payload


class Tap:
    """Make it in the pod's network namespace. No packet waits for it."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_ALL))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER)
        self._socket.setblocking(False)
        self._buffer = memoryview(bytearray(_LARGEST))
        self._senders: dict[tuple[int, int], socket.socket] = {}
        self.watch(())
        # These came before the filter did.
        with suppress(BlockingIOError):
            while self._socket.recv(1):
                pass

    def fileno(self) -> int:
        return self._socket.fileno()

    def watch(self, ports: Collection[int]) -> None:
        """With no port, it watches all."""
        self._attach(_for_ports(ports if len(ports) <= _MAX_PORTS else ()))

    def watch_payloads(self, openings: Collection[bytes]) -> None:
        """Watch the start of each packet whose data begins with one of these pairs of bytes."""
        self._attach(_for_payloads(openings))

    def close(self) -> None:
        self._socket.close()

    def _attach(self, lines: list[Any]) -> None:
        code = ctypes.create_string_buffer(_assembled([*_TO_TCP, *lines, "drop", (_KEEP, 0)]))
        program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)

    def waiting(self, most: int) -> Iterator[Packet]:
        with suppress(BlockingIOError):
            for _ in range(most):
                data = bytes(self._buffer[: self._socket.recv_into(self._buffer)])
                with suppress(struct.error):
                    yield parse(data)

    def has_missed_any(self) -> bool:
        """Since the last call."""
        counts = self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8)
        return bool(struct.unpack("II", counts)[1])

    def send_again(self, packet: Packet, mark: int = PASSED) -> None:
        """TCP ignores a duplicate. If this fails, the client's own retransmission gets through."""
        family = socket.AF_INET if len(packet.target) == 4 else socket.AF_INET6
        if (family, mark) not in self._senders:
            made = self._senders[family, mark] = socket.socket(family, socket.SOCK_RAW, 255)
            made.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            made.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _BUFFER)
        with suppress(OSError):
            address = socket.inet_ntop(family, packet.target), 0
            self._senders[family, mark].sendto(with_checksum(packet), socket.MSG_DONTWAIT, address)


def _for_ports(ports: Collection[int]) -> list[Any]:
    """Packets that open or close a connection, or carry data."""
    wanted = [(_EQUALS, port, "port", "") for port in ports]
    return [
        *([(_HALF_AT_X, 0), *wanted, (_HALF_AT_X, 2), *wanted, (_KEEP, 0)] if ports else []),
        *("port", (_BYTE_AT_X, 13), (_HAS_BITS, FIN | SYN | RST, "keep", "")),
        *(*_TO_PAYLOAD, (_LENGTH, 0), (_EXCEEDS_X, 0, "keep", "drop")),
        *("keep", (_KEEP, _LARGEST)),
    ]


def _for_payloads(openings: Collection[bytes]) -> list[Any]:
    """A load past a packet's end drops it."""
    wanted = [(_EQUALS, int.from_bytes(opening, "big"), "keep", "") for opening in openings]
    return [*_TO_PAYLOAD, (_HALF_AT_X, 0), *wanted, (_KEEP, 0), "keep", (_KEEP, _HEAD)]


def _assembled(lines: list[Any]) -> bytes:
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
