"""Report each system call in which a process of one PID namespace names a path.

fanotify reports only what is opened. It says nothing of a stat, a link on the way, or a miss.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from enum import Enum, auto
from typing import NamedTuple

from warmpod.linux import bpf
from warmpod.linux.bpf import (
    CALL,
    IF_EQUAL,
    IF_LESS,
    IF_UNEQUAL,
    JUMP,
    LOAD_64,
    MOVE,
    MOVE_REG,
    Line,
)
from warmpod.linux.syscalls import closing

RING_BYTES = 16 << 20
AT_FDCWD = -100


class Action(Enum):
    LOOK = auto()
    # The argument after the path holds the flags of open(2).
    OPEN = auto()
    CHANGE = auto()
    ENTER = auto()
    # Reported before the call, which replaces the memory that holds the path. It has no result.
    EXECUTE = auto()


class PathCall(NamedTuple):
    action: Action
    path: bytes
    # The descriptor of the folder that a relative path starts from.
    start: int
    flags: int
    result: int


class _Syscall(NamedTuple):
    action: Action
    x86_64: int | None
    aarch64: int | None
    # A letter for each argument: a descriptor of a folder, a path, or anything else.
    arguments: str


_SYSCALLS = {
    "stat": _Syscall(Action.LOOK, 4, None, "p"),
    "lstat": _Syscall(Action.LOOK, 6, None, "p"),
    "newfstatat": _Syscall(Action.LOOK, 262, 79, "dp"),
    "statx": _Syscall(Action.LOOK, 332, 291, "dp"),
    "statfs": _Syscall(Action.LOOK, 137, 43, "p"),
    "access": _Syscall(Action.LOOK, 21, None, "p"),
    "faccessat": _Syscall(Action.LOOK, 269, 48, "dp"),
    "faccessat2": _Syscall(Action.LOOK, 439, 439, "dp"),
    "readlink": _Syscall(Action.LOOK, 89, None, "p"),
    "readlinkat": _Syscall(Action.LOOK, 267, 78, "dp"),
    "getxattr": _Syscall(Action.LOOK, 191, 8, "p"),
    "lgetxattr": _Syscall(Action.LOOK, 192, 9, "p"),
    "inotify_add_watch": _Syscall(Action.LOOK, 254, 27, "-p"),
    "openat2": _Syscall(Action.LOOK, 437, 437, "dp"),
    "open": _Syscall(Action.OPEN, 2, None, "p"),
    "openat": _Syscall(Action.OPEN, 257, 56, "dp"),
    "chdir": _Syscall(Action.ENTER, 80, 49, "p"),
    "execve": _Syscall(Action.EXECUTE, 59, 221, "p"),
    "execveat": _Syscall(Action.EXECUTE, 322, 281, "dp"),
    "creat": _Syscall(Action.CHANGE, 85, None, "p"),
    "truncate": _Syscall(Action.CHANGE, 76, 45, "p"),
    "mkdir": _Syscall(Action.CHANGE, 83, None, "p"),
    "mkdirat": _Syscall(Action.CHANGE, 258, 34, "dp"),
    "mknod": _Syscall(Action.CHANGE, 133, None, "p"),
    "mknodat": _Syscall(Action.CHANGE, 259, 33, "dp"),
    "rmdir": _Syscall(Action.CHANGE, 84, None, "p"),
    "unlink": _Syscall(Action.CHANGE, 87, None, "p"),
    "unlinkat": _Syscall(Action.CHANGE, 263, 35, "dp"),
    "rename": _Syscall(Action.CHANGE, 82, None, "pp"),
    "renameat": _Syscall(Action.CHANGE, 264, 38, "dpdp"),
    "renameat2": _Syscall(Action.CHANGE, 316, 276, "dpdp"),
    "link": _Syscall(Action.CHANGE, 86, None, "pp"),
    "linkat": _Syscall(Action.CHANGE, 265, 37, "dpdp"),
    "symlink": _Syscall(Action.CHANGE, 88, None, "-p"),
    "symlinkat": _Syscall(Action.CHANGE, 266, 36, "-dp"),
    "chmod": _Syscall(Action.CHANGE, 90, None, "p"),
    "fchmodat": _Syscall(Action.CHANGE, 268, 53, "dp"),
    "fchmodat2": _Syscall(Action.CHANGE, 452, 452, "dp"),
    "chown": _Syscall(Action.CHANGE, 92, None, "p"),
    "lchown": _Syscall(Action.CHANGE, 94, None, "p"),
    "fchownat": _Syscall(Action.CHANGE, 260, 54, "dp"),
    "utime": _Syscall(Action.CHANGE, 132, None, "p"),
    "utimes": _Syscall(Action.CHANGE, 235, None, "p"),
    "utimensat": _Syscall(Action.CHANGE, 280, 88, "dp"),
    "setxattr": _Syscall(Action.CHANGE, 188, 5, "p"),
    "lsetxattr": _Syscall(Action.CHANGE, 189, 6, "p"),
}
# Offsets in struct pt_regs: the call's number, and its first four arguments.
_REGISTERS = {"x86_64": (120, (112, 104, 96, 56)), "aarch64": (280, (272, 8, 16, 24))}
_READ_KERNEL, _READ_STRING, _PID_IN_NAMESPACE = 113, 114, 120
_RESERVE, _SUBMIT, _DISCARD, _NO_WAKEUP = 131, 132, 133, 1
# A record's size is fixed before its path is read, and nearly every path fits the first.
_PATH_ROOM = (232, 4104)
_HEAD = struct.Struct("iiii")
_ACTIONS = {action.value: action for action in Action}
# Places on the program's stack.
_RECORD, _SAVED = -_HEAD.size, -320


def _program(ring: int, namespace: os.stat_result, is_entry: bool) -> list[Line]:
    """r6 is the tracepoint's arguments, r7 the call's number, r8 a path and r9 a record."""
    machine = os.uname().machine
    number_at, argument_at = _REGISTERS[machine]
    lines: list[Line] = [
        (MOVE_REG, 6, 1, 0, 0),
        *bpf.wide(1, namespace.st_dev),
        *bpf.wide(2, namespace.st_ino),
        *_address(3, 10, _RECORD),
        (MOVE, 4, 0, 0, 8),
        (CALL, 0, 0, 0, _PID_IN_NAMESPACE),
        (IF_UNEQUAL, 0, 0, "end", 0),
        *_address(1, 10, _SAVED),
        (MOVE, 2, 0, 0, number_at + 8),
        (LOAD_64, 3, 6, 0, 0),
        (CALL, 0, 0, 0, _READ_KERNEL),
        (bpf.LOAD_32, 7, 10, _SAVED + number_at, 0),
    ]
    for turn in range(1 if is_entry else 2):
        done = f"done {turn}"
        for name, syscall in _SYSCALLS.items():
            paths = [index for index, letter in enumerate(syscall.arguments) if letter == "p"]
            number, other = getattr(syscall, machine), f"not {name} {turn}"
            if number is None or turn >= len(paths):
                continue
            if is_entry != (syscall.action is Action.EXECUTE):
                continue
            places = [_SAVED + offset for offset in argument_at]
            path = paths[turn]
            has_start = syscall.arguments[:path].endswith("d")
            is_open = syscall.action is Action.OPEN
            head: list[Line] = [
                (MOVE, 1, 0, 0, syscall.action.value),
                (LOAD_64, 1, 10, places[path - 1], 0) if has_start else (MOVE, 1, 0, 0, AT_FDCWD),
                (LOAD_64, 1, 10, places[path + 1], 0) if is_open else (MOVE, 1, 0, 0, 0),
                (LOAD_64, 1, 6, 8, 0),
            ]
            lines += [(IF_UNEQUAL, 7, 0, other, number), (LOAD_64, 8, 10, places[path], 0)]
            for index, field in enumerate(head):
                lines += [field, (bpf.STORE_32, 10, 1, _RECORD + 4 * index, 0)]
            lines += [(JUMP, 0, 0, f"report {turn}", 0), other]
        lines += [(JUMP, 0, 0, "end", 0), f"report {turn}", *_report(ring, done), done]
    return [*lines, "end", (MOVE, 0, 0, 0, 0), (bpf.EXIT, 0, 0, 0, 0)]


def _report(ring: int, done: str) -> list[Line]:
    lines: list[Line] = []
    for room in _PATH_ROOM:
        fits, empty, larger = (f"{done} {room} {word}" for word in ("fits", "empty", "larger"))
        lines += bpf.wide(1, ring, is_map=True)
        lines += [(MOVE, 2, 0, 0, _HEAD.size + room), (MOVE, 3, 0, 0, 0)]
        lines += [(CALL, 0, 0, 0, _RESERVE), (IF_EQUAL, 0, 0, "end", 0), (MOVE_REG, 9, 0, 0, 0)]
        for at in range(0, _HEAD.size, 4):
            lines += [(bpf.LOAD_32, 1, 10, _RECORD + at, 0), (bpf.STORE_32, 9, 1, at, 0)]
        lines += [*_address(1, 9, _HEAD.size), (MOVE, 2, 0, 0, room), (MOVE_REG, 3, 8, 0, 0)]
        lines += [(CALL, 0, 0, 0, _READ_STRING), (MOVE_REG, 1, 9, 0, 0)]
        lines += [(MOVE, 2, 0, 0, _NO_WAKEUP), (IF_LESS, 0, 0, empty, 2)]
        lines += [(IF_LESS, 0, 0, fits, room), (CALL, 0, 0, 0, _DISCARD), (JUMP, 0, 0, larger, 0)]
        lines += [empty, (CALL, 0, 0, 0, _DISCARD), (JUMP, 0, 0, done, 0)]
        lines += [fits, (CALL, 0, 0, 0, _SUBMIT), (JUMP, 0, 0, done, 0), larger]
    return lines


def _address(register: int, base: int, offset: int) -> list[Line]:
    return [(MOVE_REG, register, base, 0, 0), (bpf.ADD, register, 0, 0, offset)]


class PathCalls:
    """Raises OSError if the kernel does not allow it. It ends when `stack` is closed."""

    def __init__(self, namespace: str, stack: ExitStack) -> None:
        self._ring = bpf.Ring(RING_BYTES, stack)
        for tracepoint in ("sys_enter", "sys_exit"):
            program = _program(self._ring.fd, os.stat(namespace), tracepoint == "sys_enter")
            stack.enter_context(closing(bpf.attach(tracepoint, program)))

    @property
    def may_have_lost_some(self) -> bool:
        return self._ring.least_room < 2 * max(_PATH_ROOM)

    def take(self) -> Iterator[PathCall]:
        for record in self._ring.records():
            action, start, flags, result = _HEAD.unpack_from(record)
            path = record[_HEAD.size : record.index(0, _HEAD.size)]
            yield PathCall(_ACTIONS[action], path, start, flags, result)
