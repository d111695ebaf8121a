"""Let a long sleep go on after a dump, in the source container and in the images.

On x86-64, CRIU makes a relative sleep fail with EINTR. The C library's sleep() then returns early.
"""

import ctypes
import errno
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from warmpod.linux import parallel, procfs, syscalls

_POLL, _NANOSLEEP, _CLOCK_NANOSLEEP = 7, 35, 230
_GETREGS, _SETREGS, _DETACH, _SEIZE, _INTERRUPT = 12, 13, 17, 0x4206, 0x4207
# Places in struct user_regs_struct.
_AX, _ORIG_AX, _IP, _REGISTERS = 10, 15, 16, 27
# With this result the kernel makes the call again, unless a signal's handler has to run.
_INTERRUPTED, _RESTART = -errno.EINTR % 2**64, -514 % 2**64
_SYSCALL_BYTES = 2
_WAIT_ALL = 0x40000000
_PATIENCE = 2


class Sleeper(NamedTuple):
    tid: int
    call: int
    # The address after its system call.
    place: int


def rewind_in_images(folder: str, pids: list[int]) -> list[Sleeper]:
    """The container is still frozen. Returns the threads that it changed."""
    # pycriu is slow to import, and `ctr` does without it.
    from warmpod.shim.oci.images import Image, pb

    found = []
    for pid in pids if os.uname().machine == "x86_64" else ():
        for tid in procfs.threads(pid) if procfs.is_alive(pid) else ():
            path = f"{folder}/core-{procfs.status(tid)['NSpid'].split()[-1]}.img"
            image = Image(path, pb.core_entry)
            registers = image.entries[0].thread_info.gpregs
            if registers.ax == _INTERRUPTED and _is_long_sleep(pid, registers):
                found.append(Sleeper(tid, registers.orig_ax, registers.ip))
                registers.ax, registers.ip = registers.orig_ax, registers.ip - _SYSCALL_BYTES
                image.write(path)
    return found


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


def rewind_in_source(sleepers: list[Sleeper], thaw: Callable[[], None]) -> None:
    """In a thread of its own: when that ends, the kernel lets go of all that it still traces."""
    parallel.Background(lambda: _rewind(sleepers, thaw)).result()


def _rewind(sleepers: list[Sleeper], thaw: Callable[[], None]) -> None:
    waiting = []
    for sleeper in sleepers:
        with suppress(OSError):
            _trace(_SEIZE, sleeper.tid)
            _trace(_INTERRUPT, sleeper.tid)
            waiting.append(sleeper)
    thaw()
    deadline = time.monotonic() + _PATIENCE
    while waiting and time.monotonic() < deadline:
        waiting = [sleeper for sleeper in waiting if not _is_done(sleeper)]
        time.sleep(0.001)


def _is_done(sleeper: Sleeper) -> bool:
    with suppress(OSError):
        stopped, status = os.waitpid(sleeper.tid, os.WNOHANG | _WAIT_ALL)
        if not stopped:
            return False
        registers = (ctypes.c_uint64 * _REGISTERS)()
        _trace(_GETREGS, sleeper.tid, registers)
        if (registers[_AX], registers[_IP]) == (_INTERRUPTED, sleeper.place):
            registers[_AX], registers[_ORIG_AX] = _RESTART, sleeper.call
            _trace(_SETREGS, sleeper.tid, registers)
        # A stop without an event is that of a signal, which the thread must still get.
        _trace(_DETACH, sleeper.tid, ctypes.c_void_p(0 if status >> 16 else os.WSTOPSIG(status)))
    return True


def _trace(request: int, tid: int, data: object = None) -> None:
    syscalls.call("ptrace", request, tid, None, data)
