"""Let a long sleep go on after a dump, in the source container and in the images.

On x86-64, CRIU makes a relative sleep fail with EINTR. The C library's sleep() then returns early.

After any stop, such as a freeze that runc tries again, a sleep goes on as restart_syscall. Its
arguments stay in the registers, but the call's number is gone. The thread's kernel stack still
shows the call until the thread is frozen, so the threads are looked at before that too.
"""

import ctypes
import errno
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.linux import atomicfile, procfs, ptrace, syscalls

_POLL, _NANOSLEEP, _FUTEX, _RESTART_SYSCALL, _CLOCK_NANOSLEEP = 7, 35, 202, 219, 230
_INTERRUPTED = -errno.EINTR % 2**64
_SYSCALL_BYTES = 2
# A clock's id is below this, and an address is not.
_CLOCKS = 16
_ENTRY_OR_SLEEP = re.compile("entry_SYSCALL|do_syscall_64|x64_sys_call|restart_syscall|nanosleep")


class Wait(NamedTuple):
    """What stays the same when a thread's call is restarted."""

    thread: int
    # The first four.
    arguments: tuple[int, ...]
    place: int


# The number of the call that began each wait, or that of restart_syscall if it is not known.
Calls = dict[Wait, int]


def look(pids: list[int]) -> Calls:
    found = {}
    for thread in _threads(pids):
        if call := procfs.system_call(thread):
            wait = Wait(thread, call.arguments[:4], call.place)
            is_restarted = call.number == _RESTART_SYSCALL
            found[wait] = _call_on_stack(wait) if is_restarted else call.number
    return found


def look_when_frozen(pids: list[int], before: Calls) -> Calls:
    """Raises SnapshotError if a dump might end a long sleep for good."""
    found = look(pids)
    for wait, number in found.items():
        if number == _RESTART_SYSCALL:
            found[wait] = before.get(wait, number)
        if found[wait] == _RESTART_SYSCALL and _may_be_long_sleep(wait):
            who = procfs.named(wait.thread)
            detail = f"the kernel does not show which call {who} waits in, and a dump would end it"
            raise SnapshotError(Reason.DUMP_FAILED, detail)
    return found


def rewind_in_images(folder: str, pids: list[int], calls: Calls) -> list[ptrace.InterruptedCall]:
    """The container is still frozen. Returns the threads that it changed."""
    # pycriu is slow to import, and `ctr` does without it.
    from warmpod.shim.oci.images import Image, pb

    found = []
    for thread in _threads(pids):
        path = f"{folder}/core-{procfs.status(thread)['NSpid'].split()[-1]}.img"
        image = Image(path, pb.core_entry)
        registers = image.entries[0].thread_info.gpregs
        wait = Wait(thread, (registers.di, registers.si, registers.dx, registers.r10), registers.ip)
        number = registers.orig_ax
        if number == _RESTART_SYSCALL:
            number = calls.get(wait, number)
        if registers.ax == _INTERRUPTED and _is_long_sleep(number, wait):
            found.append(ptrace.InterruptedCall(thread, number, wait.place))
            registers.ax = registers.orig_ax = number
            registers.ip -= _SYSCALL_BYTES
            image.write(path)
    return found


def _threads(pids: list[int]) -> Iterator[int]:
    if os.uname().machine == "x86_64":
        for pid in filter(procfs.is_alive, pids):
            yield from procfs.threads(pid)


def _call_on_stack(wait: Wait) -> int:
    # The thread may have exited, and a kernel may be built without stack traces.
    with suppress(OSError):
        stack = atomicfile.read_text(f"/proc/{wait.thread}/stack")
        if "do_restart_poll" in stack:
            return _POLL
        if "futex" in stack:
            return _FUTEX
        # The only other calls that are restarted so. A trace leaves out the scheduler's
        # functions, and a restarted sleep is in nothing else.
        if stack and all(map(_ENTRY_OR_SLEEP.search, stack.splitlines())):
            return _sleep_call(wait)
    return _RESTART_SYSCALL


def _sleep_call(wait: Wait) -> int:
    return _CLOCK_NANOSLEEP if wait.arguments[0] < _CLOCKS else _NANOSLEEP


def _may_be_long_sleep(wait: Wait) -> bool:
    # The arguments of another call need not be addresses.
    with suppress(OSError, OverflowError, struct.error):
        return _is_long_sleep(_POLL, wait) or _is_long_sleep(_sleep_call(wait), wait)
    return False


def _is_long_sleep(number: int, wait: Wait) -> bool:
    if number == _POLL:
        _, descriptors, milliseconds, _ = wait.arguments
        return not descriptors and ctypes.c_int(milliseconds).value not in range(1000)
    if number not in (_NANOSLEEP, _CLOCK_NANOSLEEP):
        return False
    wanted, left = wait.arguments[:2] if number == _NANOSLEEP else wait.arguments[2:]
    # A caller that keeps the time left in another place goes on from there by itself.
    if left not in (0, wanted):
        return False
    with syscalls.closing(os.open(f"/proc/{wait.thread}/mem", os.O_RDONLY)) as memory:
        return bool(struct.unpack("q", os.pread(memory, 8, wanted))[0])
