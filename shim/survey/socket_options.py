"""The options and multicast groups of a socket, compared with those of a new one."""

import ctypes
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from warmpod.linux import atomicfile, syscalls
from warmpod.shim.survey import known
from warmpod.shim.survey.descriptors import HeldDescriptor
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding, SocketOption

Values = dict[tuple[int, int], bytes]

_ROOM = 16
_MCAST_MSFILTER = 48
# struct group_filter, without sources.
_GROUP_FILTER = struct.Struct("I4x128sII")


class Options:
    """For the sockets of one network namespace, which this thread is in."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._defaults: dict[tuple[int, int, int], Values] = {}

    def survey(
        self, held: HeldDescriptor, line: socket.socket, is_connected: bool
    ) -> Iterator[Finding | SocketOption]:
        usual = self._usual(line)
        for (level, number), value in _read(line, list(usual)).items():
            if value == usual[level, number]:
                continue
            if name := known.LOST_OPTIONS.get(level, {}).get(number):
                yield finding("unknown-state", f"{held.holder} has set {name} on a socket.")
            elif not (is_connected and _follows_route(level, number)):
                yield SocketOption(held.inner, held.fd, level, number, value)
        if line.type != socket.SOCK_STREAM and line.family in (socket.AF_INET, socket.AF_INET6):
            for group in self._joined(line):
                yield finding("multicast", f"{held.holder} has joined the multicast group {group}.")

    def _usual(self, line: socket.socket) -> Values:
        kind = (line.family, line.type, line.proto)
        if kind not in self._defaults:
            tables = (known.REPAIRED_OPTIONS, known.UNCONNECTED_OPTIONS, known.LOST_OPTIONS)
            every = [(level, n) for table in tables for level in table for n in table[level]]
            if line.family not in (socket.AF_INET, socket.AF_INET6):
                every = [option for option in every if option[0] == socket.SOL_SOCKET]
            # Only some groups may make an ICMP socket. It has the defaults of a UDP one.
            protocol = 0 if line.type == socket.SOCK_DGRAM else line.proto
            with socket.socket(line.family, line.type, protocol) as new:
                self._defaults[kind] = _read(new, every)
        return self._defaults[kind]

    def _joined(self, line: socket.socket) -> Iterator[str]:
        """The kernel lists the pod's groups, and has a filter only for those of the socket."""
        for family, index, packed in self._groups():
            is_v4 = family == socket.AF_INET
            address = struct.pack("H2x" if is_v4 else "H6x", family) + packed
            request = ctypes.create_string_buffer(_GROUP_FILTER.pack(index, address, 0, 0))
            size = ctypes.c_uint32(_GROUP_FILTER.size)
            level = socket.IPPROTO_IP if is_v4 else socket.IPPROTO_IPV6
            with suppress(OSError):
                arguments = (line.fileno(), level, _MCAST_MSFILTER, request, ctypes.byref(size))
                syscalls.call("getsockopt", *arguments)
                yield socket.inet_ntop(family, packed)

    def _groups(self) -> Iterator[tuple[int, int, bytes]]:
        with suppress(FileNotFoundError):
            index = 0
            for row in atomicfile.read_text(f"/proc/{self._pid}/net/igmp").splitlines()[1:]:
                if re.match(r"\d", row):
                    index = int(row.split()[0])
                else:
                    yield socket.AF_INET, index, struct.pack("I", int(row.split()[0], 16))
        with suppress(FileNotFoundError):
            for row in atomicfile.read_text(f"/proc/{self._pid}/net/igmp6").splitlines():
                yield socket.AF_INET6, int(row.split()[0]), bytes.fromhex(row.split()[2])


def _follows_route(level: int, number: int) -> bool:
    """An accepted connection takes its multicast hop limit from the first packet."""
    name = known.REPAIRED_OPTIONS[level].get(number)
    return name is None or "MULTICAST" in name


def _read(line: socket.socket, options: list[tuple[int, int]]) -> Values:
    """Without those that this kernel or this kind of socket does not have."""
    values = {}
    for option in options:
        try:
            values[option] = line.getsockopt(*option, _ROOM)
        except OSError:
            continue
    return values
