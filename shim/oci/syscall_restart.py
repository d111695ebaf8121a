"""Let a long sleep go on after a dump, in the source container and in the images.

On x86-64, CRIU makes a relative sleep fail with EINTR. The C library's sleep() then returns early.
"""

import ctypes
import errno
import os
import struct
from contextlib import suppress
from typing import Any

from warmpod.linux import procfs, syscalls
from warmpod.linux.ptrace import InterruptedCall

_POLL, _NANOSLEEP, _RESTART_SYSCALL, _CLOCK_NANOSLEEP = 7, 35, 219, 230
# mov eax, NUMBER; syscall
_PLAIN_CALL = struct.Struct("<BI2s")
_INTERRUPTED = -errno.EINTR % 2**64
_SYSCALL_BYTES = 2


def rewind_in_images(folder: str, pids: list[int]) -> list[InterruptedCall]:
    """The container is still frozen. Returns the threads that it changed."""
    # pycriu is slow to import, and `ctr` does without it.
    from warmpod.shim.oci.images import Image, pb

    found = []
    for pid in pids if os.uname().machine == "x86_64" else ():
        for tid in procfs.threads(pid) if procfs.is_alive(pid) else ():
            path = f"{folder}/core-{procfs.status(tid)['NSpid'].split()[-1]}.img"
            image = Image(path, pb.core_entry)
            registers = image.entries[0].thread_info.gpregs
            if (registers.ax, registers.orig_ax) == (_INTERRUPTED, _RESTART_SYSCALL):
                registers.orig_ax = first_call(pid, registers.ip)
            if registers.ax == _INTERRUPTED and _is_long_sleep(pid, registers):
                found.append(InterruptedCall(tid, registers.orig_ax, registers.ip))
                registers.ax, registers.ip = registers.orig_ax, registers.ip - _SYSCALL_BYTES
                image.write(path)
    return found


def first_call(pid: int, place: int) -> int:
    """A sleep goes on as restart_syscall after any stop, such as a freeze that runc tries again.

    Only the code before `place` still shows which call it was, and only if it names it plainly.
    """
    with suppress(OSError), syscalls.closing(os.open(f"/proc/{pid}/mem", os.O_RDONLY)) as memory:
        code = os.pread(memory, _PLAIN_CALL.size, place - _PLAIN_CALL.size)
        move, number, call = _PLAIN_CALL.unpack(code)
        if (move, call) == (0xB8, b"\x0f\x05"):
            return int(number)
    return _RESTART_SYSCALL


def _is_long_sleep(pid: int, registers: Any) -> bool:
    if registers.orig_ax == _POLL:
        return not registers.si and ctypes.c_int(registers.dx).value not in range(1000)
    if registers.orig_ax not in (_NANOSLEEP, _CLOCK_NANOSLEEP):
        return False
    is_plain = registers.orig_ax == _NANOSLEEP
    wanted, left = (registers.di, registers.si) if is_plain else (registers.dx, registers.r10)
    # A caller that keeps the time left in another place goes on from there by itself.
    if left not in (0, wanted):
        return False
    with syscalls.closing(os.open(f"/proc/{pid}/mem", os.O_RDONLY)) as memory:
        return bool(struct.unpack("q", os.pread(memory, 8, wanted))[0])
