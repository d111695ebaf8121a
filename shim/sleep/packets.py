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
_TCP = struct.Struct("!HHI4xBB")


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
        code = ctypes.create_string_buffer(_filter(ports if len(ports) <= _MAX_PORTS else ()))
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


def _filter(ports: Collection[int]) -> bytes:
    """Classic BPF for TCP packets that open or close a connection or carry data, and are not ours.

    A line is a label, or an opcode and its operand, with the labels to go to if true and if false.
    """
    load_byte, load_header_length, load_x = 0x30, 0xB1, 0x01
    load_word, load_half_at_x, load_byte_at_x, load_length = 0x20, 0x48, 0x50, 0x80
    equals, has_bits, exceeds_x, keep, add_x, to_x = 0x15, 0x45, 0x2D, 0x06, 0x0C, 0x07
    shift_left, shift_right, protocol, mark = 0x64, 0x74, 0xFFFFF000, 0xFFFFF014
    wanted = [(equals, port, "port", "") for port in ports]
    lines: list[Any] = [
        (load_word, mark),
        *((equals, own, "drop", "") for own in (prober.MARK, PASSED, PROBE)),
        *((load_word, protocol), (equals, _ETH_IP, "", "v6")),
        *((load_byte, 9), (load_header_length, 0), (equals, socket.IPPROTO_TCP, "tcp", "drop")),
        *("v6", (equals, _ETH_IPV6, "", "drop")),
        *((load_byte, 6), (load_x, 40), (equals, socket.IPPROTO_TCP, "tcp", "drop")),
        "tcp",
        *([(load_half_at_x, 0), *wanted, (load_half_at_x, 2), *wanted, (keep, 0)] if ports else []),
        *("port", (load_byte_at_x, 13), (has_bits, FIN | SYN | RST, "keep", "")),
        *((load_byte_at_x, 12), (shift_right, 4), (shift_left, 2), (add_x, 0), (to_x, 0)),
        *((load_length, 0), (exceeds_x, 0, "keep", "drop")),
        *("keep", (keep, _LARGEST), "drop", (keep, 0)),
    ]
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
