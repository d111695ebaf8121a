"""Just enough eBPF to run a program at a raw tracepoint and read what it puts in a ring buffer."""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack

from warmpod.linux.syscalls import call, closing

# Opcodes. Those that end in _REG take a second register, and the others a constant.
MOVE, MOVE_REG, ADD, LOAD_32, LOAD_64, STORE_32 = 0xB7, 0xBF, 0x07, 0x61, 0x79, 0x63
JUMP, IF_EQUAL, IF_UNEQUAL, IF_LESS, CALL, EXIT = 0x05, 0x15, 0x55, 0xC5, 0x85, 0x95

_NUMBER = {"x86_64": 321, "aarch64": 280}
_MAP_CREATE, _PROG_LOAD, _RAW_TRACEPOINT_OPEN = 0, 5, 17
_RING_BUFFER, _RAW_TRACEPOINT = 27, 17
_BUSY, _DISCARDED = 1 << 31, 1 << 30
_LENGTH = struct.Struct("I")

# An instruction, or a label. An instruction has an opcode, a target and a source register, an
# offset or the label to jump to, and a constant.
Line = tuple[int, int, int, int | str, int] | str


def wide(register: int, value: int, is_map: bool = False) -> list[Line]:
    return [(0x18, register, int(is_map), 0, value), (0, 0, 0, 0, value >> 32)]


def _assembled(lines: list[Line]) -> bytes:
    code: list[tuple[int, int, int, int | str, int]] = []
    labels = {}
    for line in lines:
        if isinstance(line, str):
            labels[line] = len(code)
        else:
            code.append(line)
    return b"".join(
        struct.pack(
            "BBhI",
            opcode,
            source << 4 | target,
            labels[offset] - index - 1 if isinstance(offset, str) else offset,
            constant & 0xFFFFFFFF,
        )
        for index, (opcode, target, source, offset, constant) in enumerate(code)
    )


def _bpf(command: int, layout: str, *fields: int | bytes) -> int:
    buffers = {f: ctypes.create_string_buffer(f) for f in fields if isinstance(f, bytes)}
    values = (ctypes.addressof(buffers[f]) if isinstance(f, bytes) else f for f in fields)
    request = ctypes.create_string_buffer(struct.pack(layout, *values))
    return call("syscall", _NUMBER[os.uname().machine], command, request, len(request) - 1)


def attach(tracepoint: str, lines: list[Line]) -> int:
    """The program runs until the descriptor is closed, so it cannot outlive this process."""
    code = _assembled(lines)
    # The kernel lends the helpers that read memory only to a program that declares this.
    licence = b"GPL"
    with closing(_bpf(_PROG_LOAD, "IIQQ", _RAW_TRACEPOINT, len(code) // 8, code, licence)) as fd:
        return _bpf(_RAW_TRACEPOINT_OPEN, "QI", tracepoint.encode(), fd)


class Ring:
    def __init__(self, size: int, stack: ExitStack) -> None:
        self.fd = stack.enter_context(closing(_bpf(_MAP_CREATE, "4I", _RING_BUFFER, 0, 0, size)))
        self._size, page = size, mmap.PAGESIZE
        consumer = stack.enter_context(mmap.mmap(self.fd, page))
        # The data is mapped twice in a row, so no record wraps around.
        self._data = stack.enter_context(
            mmap.mmap(self.fd, page + 2 * size, prot=mmap.PROT_READ, offset=page)
        )
        # Through these, a position is read or written in one piece.
        self._taken = stack.enter_context(memoryview(consumer).cast("Q"))
        self._given = stack.enter_context(memoryview(self._data).cast("Q"))
        self.least_room = size

    def records(self) -> Iterator[bytes]:
        position, end = self._taken[0], self._given[0]
        while position < end:
            start = mmap.PAGESIZE + position % self._size
            if (header := _LENGTH.unpack_from(self._data, start)[0]) & _BUSY:
                break
            length = header & ~_DISCARDED
            if length == header:
                yield self._data[start + 8 : start + 8 + length]
            before, position = position, position + (length + 15 & ~7)
            self._taken[0] = position
            self.least_room = min(self.least_room, self._size - self._given[0] + before)
