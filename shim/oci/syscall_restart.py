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
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_duration
from warmpod.linux import atomicfile, procfs, ptrace, syscalls

_POLL, _NANOSLEEP, _FUTEX, _RESTART_SYSCALL, _CLOCK_NANOSLEEP = 7, 35, 202, 219, 230
_INTERRUPTED = -errno.EINTR % 2**64
_SYSCALL_BYTES = 2
_TIMER_ABSTIME = 1
# A clock's id is below this, and an address is not.
_CLOCKS = 16
_ENTRY_OR_SLEEP = re.compile("entry_SYSCALL|do_syscall_64|x64_sys_call|restart_syscall|nanosleep")


class Wait(NamedTuple):
    """What stays the same when a thread's call is restarted."""

    thread: int
    # The first four.
    arguments: tuple[int, ...]
    place: int


class _LongSleep(NamedTuple):
    # The seconds that it waits anew after each dump, if the kernel does not tell it the time left.
    repeats: float


# The number of the call that began each wait, or that of restart_syscall if it is not known.
CallNumbers = dict[Wait, int]


def look(pids: list[int]) -> CallNumbers:
    found = {}
    for thread in _threads(pids):
        if call := procfs.system_call(thread):
            wait = Wait(thread, call.arguments[:4], call.place)
            is_restarted = call.number == _RESTART_SYSCALL
            found[wait] = _call_on_stack(wait) if is_restarted else call.number
    return found


def look_when_frozen(pids: list[int], before: CallNumbers) -> CallNumbers:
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


def require_end_within(pids: list[int], period: float) -> None:
    """Raises SnapshotError for a sleep that would never end, with a dump in every `period`."""
    for wait, number in look(pids).items():
        if (sleep := _sleep_of(number, wait)) and sleep.repeats >= period:
            detail = (
                f"each save would make {procfs.named(wait.thread)} begin its sleep of"
                f" {format_duration(sleep.repeats)} anew; set a longer warmpod.io/save-every"
            )
            raise SnapshotError(Reason.UNSUPPORTED, detail)


def rewind_in_images(
    folder: str, pids: list[int], calls: CallNumbers
) -> list[ptrace.InterruptedCall]:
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
        if registers.ax == _INTERRUPTED and _sleep_of(number, wait):
            found.append(ptrace.InterruptedCall(thread, number, wait.place))
            registers.ax = registers.orig_ax = number
            registers.ip -= _SYSCALL_BYTES
            image.write(path)
    return found


def _threads(pids: list[int]) -> Iterator[int]:
    if ptrace.HAS_REGISTERS:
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
    return bool(_sleep_of(_POLL, wait) or _sleep_of(_sleep_call(wait), wait))


def _sleep_of(number: int, wait: Wait) -> _LongSleep | None:
    """None for any other call, and for a sleep that needs no help."""
    if number == _POLL:
        _, descriptors, timeout, _ = wait.arguments
        milliseconds = ctypes.c_int(timeout).value
        if descriptors or milliseconds in range(1000):
            return None
        return _LongSleep(repeats=max(0, milliseconds) / 1000)
    if number == _NANOSLEEP:
        wanted, left, _, _ = wait.arguments
    elif number == _CLOCK_NANOSLEEP and not wait.arguments[1] & _TIMER_ABSTIME:
        _, _, wanted, left = wait.arguments
    else:
        return None
    # A caller that keeps the time left in another place goes on from there by itself.
    if left not in (0, wanted):
        return None
    # If the call is only a guess, that need not be an address.
    with suppress(OSError, OverflowError):
        with syscalls.closing(os.open(f"/proc/{wait.thread}/mem", os.O_RDONLY)) as memory:
            seconds = int.from_bytes(os.pread(memory, 8, wanted), "little")
        if seconds:
            return _LongSleep(repeats=0 if left else seconds)
    return None
