"""Hold every thread of a process tree still. Neither the processes nor their parents can tell."""

import ctypes
import errno
import os
import signal
import struct
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from warmpod.linux import processes, procfs, syscalls

T = TypeVar("T")

_CONT, _GETREGS, _SETREGS, _DETACH, _SYSCALL = 7, 12, 13, 17, 24
_SETOPTIONS, _SEIZE, _INTERRUPT = 0x4200, 0x4206, 0x4207
_GETSIGMASK, _SETSIGMASK, _GET_RSEQ = 0x420A, 0x420B, 0x420F
_TRACESYSGOOD, _EXITKILL, _SUSPEND_SECCOMP = 1, 1 << 20, 1 << 21
_EVENT_STOP, _SYSCALL_STOP = 128, signal.SIGTRAP | 0x80
_ALL_OF_THIS_THREAD = 0x40000000 | 0x20000000
_STOP_WAIT = 2

# Registers are read and written only on x86-64.
HAS_REGISTERS = os.uname().machine == "x86_64"
_Registers = ctypes.c_int64 * 27
_RAX, _RDX, _RSI, _RDI, _ORIG_RAX, _RIP, _CS = 10, 12, 13, 14, 15, 16, 17
_CS_64, _MADVISE, _RESTART_UNLESS_HANDLED = 0x33, 28, -514
# A stop makes these fail with EINTR: the epoll waits, and reads and accepts that have a timeout.
_INTERRUPTED = (232, 281, 441, 0, 19, 43, 45, 47, 288)
# The kernel's results for a system call that it will restart.
_RESTARTING = (-512, -513, _RESTART_UNLESS_HANDLED, -516)


class Hold:
    """If this process dies, the threads run on, unless `guard` is in force."""

    def __init__(self, init: int) -> None:
        # A tracer is one thread. When it ends, the kernel lets go of whatever it still has.
        self._init, self._tracer = init, ThreadPoolExecutor(1, "ptrace")
        self._stopped: set[int] = set()
        self.pids: list[int] = []
        # Whether every thread was waiting in a system call. True if that cannot be told.
        self.was_at_rest = True
        try:
            self._do(self._stop_all)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        def detach() -> None:
            for thread in self._stopped:
                with suppress(ProcessLookupError):
                    _request(_DETACH, thread)

        self._do(detach)
        self._tracer.shutdown()

    def guard(self) -> None:
        """From now until `release`, the kernel kills the processes if this one dies."""

        def set_option() -> None:
            for thread in self._stopped:
                _request(_SETOPTIONS, thread, data=_EXITKILL)

        self._do(set_option)

    def has_lost_any(self) -> bool:
        """Whether a thread has been killed. Its parent hears of that only after `release`."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT | _ALL_OF_THIS_THREAD
        return self._do(lambda: os.waitid(os.P_ALL, 0, flags)) is not None

    def may_advise(self, pid: int) -> bool:
        return HAS_REGISTERS and self._do(lambda: _registers(self._caller(pid))[_CS]) == _CS_64

    def kernel_writes(self, pid: int) -> tuple[int, int]:
        """The addresses that the kernel updates while `advise` runs: its thread's rseq area."""
        found = ctypes.create_string_buffer(24)
        with suppress(OSError):
            self._do(lambda: _request(_GET_RSEQ, self._caller(pid), len(found), found))
        start, size = struct.unpack_from("QI", found)
        return start, start + size

    def advise(self, pid: int, calls: Sequence[tuple[int, int, int]]) -> None:
        """Have the process call madvise with each address, length and advice. It needs `guard`."""
        self._do(lambda: _advise(self._caller(pid), _syscall_instruction(pid), calls))

    def _do(self, work: Callable[[], T]) -> T:
        return self._tracer.submit(work).result()

    def _caller(self, pid: int) -> int:
        """A thread that is in a system call is not in a restartable sequence."""
        own = [thread for thread in procfs.threads(pid) if thread in self._stopped]
        return next((thread for thread in own if _registers(thread)[_ORIG_RAX] >= 0), own[0])

    def _stop_all(self) -> None:
        seen, deadline = set[int](), time.monotonic() + _STOP_WAIT
        while True:
            pids = processes.tree(self._init)
            if not (new := {thread for pid in pids for thread in procfs.threads(pid)} - seen):
                self.pids = [pid for pid in pids if pid in self._stopped]
                return
            seen |= new
            self._stopped |= (seized := set(filter(_seize, new)))
            for thread in seized:
                if _await_stop(thread, deadline):
                    self.was_at_rest &= _restart_wait(thread)
                else:
                    self._stopped.remove(thread)


def _request(kind: int, thread: int, address: int = 0, data: object = 0) -> None:
    value = ctypes.c_void_p(data) if isinstance(data, int) else data
    syscalls.call("ptrace", kind, thread, ctypes.c_void_p(address), value)


def _seize(thread: int) -> bool:
    try:
        _request(_SEIZE, thread)
        _request(_INTERRUPT, thread)
    except OSError:
        if procfs.status(thread).get("State", "X")[0] not in "ZX":
            raise
        return False
    return True


def _await_stop(thread: int, deadline: float) -> bool:
    """False if the thread has exited."""
    while time.monotonic() < deadline:
        found, status = os.waitpid(thread, os.WNOHANG | _ALL_OF_THIS_THREAD)
        if not found:
            time.sleep(0.0005)
        elif not os.WIFSTOPPED(status) or status >> 16 == _EVENT_STOP:
            return os.WIFSTOPPED(status)
        else:
            # A signal came first. It is delivered, and the thread stops before its handler.
            _request(_INTERRUPT, thread)
            _request(_CONT, thread, data=os.WSTOPSIG(status))
    raise TimeoutError(f"{procfs.named(thread)} did not stop within {_STOP_WAIT} s")


def _registers(thread: int) -> "ctypes.Array[ctypes.c_int64]":
    _request(_GETREGS, thread, data=(found := _Registers()))
    return found


def _restart_wait(thread: int) -> bool:
    """Otherwise a server would run its expired timers before it looks for the new request.

    False if the thread was not waiting.
    """
    if not HAS_REGISTERS:
        return True
    now = _registers(thread)
    if (now[_RAX], now[_CS]) == (-errno.EINTR, _CS_64) and now[_ORIG_RAX] in _INTERRUPTED:
        now[_RAX] = _RESTART_UNLESS_HANDLED
        _request(_SETREGS, thread, data=now)
    return now[_ORIG_RAX] >= 0 and now[_RAX] in (*_RESTARTING, -errno.EINTR)


def _syscall_instruction(pid: int) -> int:
    vdso = next(mapping for mapping in procfs.mappings(pid) if mapping.path == "[vdso]")
    with syscalls.closing(os.open(f"/proc/{pid}/mem", os.O_RDONLY)) as memory:
        return vdso.start + os.pread(memory, vdso.end - vdso.start, vdso.start).index(b"\x0f\x05")


def _advise(thread: int, instruction: int, calls: Sequence[tuple[int, int, int]]) -> None:
    has_filter = procfs.status(thread)["Seccomp"] != "0"
    _request(_SETOPTIONS, thread, data=_EXITKILL | _TRACESYSGOOD | _SUSPEND_SECCOMP * has_filter)
    saved, mask = _registers(thread), ctypes.create_string_buffer(8)
    _request(_GETSIGMASK, thread, len(mask), mask)
    _request(_SETSIGMASK, thread, len(mask), b"\xff" * len(mask))
    for address, length, advice in calls:
        now = _Registers(*saved)
        now[_RIP], now[_RAX], now[_ORIG_RAX] = instruction, _MADVISE, -1
        now[_RDI], now[_RSI], now[_RDX] = address, length, advice
        _request(_SETREGS, thread, data=now)
        for _ in ("entry", "exit"):
            _request(_SYSCALL, thread)
            if (status := os.waitpid(thread, _ALL_OF_THIS_THREAD)[1]) >> 8 != _SYSCALL_STOP:
                raise OSError(f"{procfs.named(thread)} was disturbed (status {status:#x})")
    # Only from this kind of stop does the kernel restart the thread's own system call.
    _request(_INTERRUPT, thread)
    _request(_CONT, thread)
    _await_stop(thread, time.monotonic() + _STOP_WAIT)
    _request(_SETREGS, thread, data=saved)
    _request(_SETSIGMASK, thread, len(mask), mask)
    _request(_SETOPTIONS, thread, data=_EXITKILL)
