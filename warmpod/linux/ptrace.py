"""The one binding of ptrace. Neither a traced process nor its parent can tell."""

import ctypes
import errno
import os
import signal
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from warmpod.linux import parallel, processes, procfs, syscalls

T = TypeVar("T")
# Takes the number of a system call and its arguments. Raises OSError.
CallInProcess = Callable[..., int]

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
_RAX, _ORIG_RAX, _RIP, _CS = 10, 15, 16, 17
# rdi, rsi, rdx, r10, r8 and r9.
_ARGUMENTS = 14, 13, 12, 7, 9, 8
_CS_64, _RESTART_UNLESS_HANDLED = 0x33, -514
# A stop makes reads and accepts that have a timeout fail with EINTR, which few programs expect.
_INTERRUPTED = (0, 19, 43, 45, 47, 288)


class InterruptedCall(NamedTuple):
    thread: int
    number: int
    # The address after the instruction that made it.
    place: int


class Hold:
    """Holds every thread of a process tree still.

    If this process dies, the threads run on. A process that is inside `calling` is killed.
    """

    def __init__(self, init: int, is_stopped: bool = False) -> None:
        """Of a process that a signal has stopped, it takes only the first thread."""
        self._is_stopped = is_stopped
        # A tracer is one thread. When it ends, the kernel lets go of whatever it still has.
        self._init, self._tracer = init, ThreadPoolExecutor(1, "ptrace")
        self._stopped: set[int] = set()

    def __enter__(self) -> "Hold":
        try:
            self._do(self._stop_all)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        def detach() -> None:
            for thread in self._stopped:
                with suppress(ProcessLookupError):
                    _request(_DETACH, thread)

        self._do(detach)
        self._tracer.shutdown()

    def may_call(self, pid: int) -> bool:
        if not HAS_REGISTERS or pid not in self._stopped:
            return False
        return self._do(lambda: _registers(self._caller(pid))[_CS]) == _CS_64

    def kernel_writes(self, pid: int) -> tuple[int, int]:
        """The addresses that the kernel updates inside `calling`: its thread's rseq area."""
        found = ctypes.create_string_buffer(24)
        with suppress(OSError):
            self._do(lambda: _request(_GET_RSEQ, self._caller(pid), len(found), found))
        start, size = struct.unpack_from("QI", found)
        return start, start + size

    @contextmanager
    def calling(self, pid: int) -> Iterator[CallInProcess]:
        """Have one of the process's threads make system calls."""
        caller = self._do(lambda: _Caller(self._caller(pid), _syscall_instruction(pid)))
        try:
            yield lambda *call: self._do(lambda: caller.call(*call))
        finally:
            self._do(caller.put_back)

    def _do(self, work: Callable[[], T]) -> T:
        return self._tracer.submit(work).result()

    def _caller(self, pid: int) -> int:
        """A thread that is in a system call is not in a restartable sequence."""
        own = [thread for thread in procfs.threads(pid) if thread in self._stopped]
        return next((thread for thread in own if _registers(thread)[_ORIG_RAX] >= 0), own[0])

    def _stop_all(self) -> None:
        seen, deadline = set[int](), time.monotonic() + _STOP_WAIT
        while True:
            pids = [] if self._is_stopped else processes.tree(self._init)
            threads = {self._init} | {thread for pid in pids for thread in procfs.threads(pid)}
            if not (new := threads - seen):
                return
            seen |= new
            self._stopped |= (seized := set(filter(_seize, new)))
            for thread in seized:
                if _await_stop(thread, deadline):
                    _restart_wait(thread)
                else:
                    self._stopped.remove(thread)


def restart_calls(calls: list[InterruptedCall], thaw: Callable[[], None]) -> None:
    """Thaw frozen threads, and have them make these calls again in place of failing with EINTR."""

    def restart() -> None:
        seized = []
        for call in calls:
            # A thread that is gone, or has a debugger, sees the EINTR.
            with suppress(OSError):
                seized += [call] if _seize(call.thread) else []
        thaw()
        deadline = time.monotonic() + _STOP_WAIT
        for call in seized:
            with suppress(OSError):
                if _await_stop(call.thread, deadline):
                    _restart(call)

    # When the thread ends, the kernel lets go of all that it still traces.
    parallel.Background(restart).result()


def _restart(call: InterruptedCall) -> None:
    now = _registers(call.thread)
    if (now[_RAX], now[_RIP]) == (-errno.EINTR, call.place):
        now[_RAX], now[_ORIG_RAX] = _RESTART_UNLESS_HANDLED, call.number
        _request(_SETREGS, call.thread, data=now)
    _request(_DETACH, call.thread)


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


def _restart_wait(thread: int) -> None:
    if HAS_REGISTERS:
        now = _registers(thread)
        if (now[_RAX], now[_CS]) == (-errno.EINTR, _CS_64) and now[_ORIG_RAX] in _INTERRUPTED:
            now[_RAX] = _RESTART_UNLESS_HANDLED
            _request(_SETREGS, thread, data=now)


def _syscall_instruction(pid: int) -> int:
    vdso = next(mapping for mapping in procfs.mappings(pid) if mapping.path == "[vdso]")
    with syscalls.closing(os.open(f"/proc/{pid}/mem", os.O_RDONLY)) as memory:
        return vdso.start + os.pread(memory, vdso.end - vdso.start, vdso.start).index(b"\x0f\x05")


class _Caller:
    def __init__(self, thread: int, instruction: int) -> None:
        self._thread, self._instruction = thread, instruction
        has_filter = procfs.status(thread)["Seccomp"] != "0"
        options = _EXITKILL | _TRACESYSGOOD | _SUSPEND_SECCOMP * has_filter
        _request(_SETOPTIONS, thread, data=options)
        self._saved = _registers(thread)
        self._mask = ctypes.create_string_buffer(8)
        _request(_GETSIGMASK, thread, len(self._mask), self._mask)
        _request(_SETSIGMASK, thread, len(self._mask), b"\xff" * len(self._mask))

    def call(self, number: int, *arguments: int) -> int:
        now = _Registers(*self._saved)
        now[_RIP], now[_RAX], now[_ORIG_RAX] = self._instruction, number, -1
        for register, value in zip(_ARGUMENTS, arguments, strict=False):
            now[register] = value
        _request(_SETREGS, self._thread, data=now)
        for _ in ("entry", "exit"):
            _request(_SYSCALL, self._thread)
            # A stopped process reports both its own stop and the one that we have asked for.
            while (status := self._await_status()) >> 16 == _EVENT_STOP:
                _request(_SYSCALL, self._thread)
            if status >> 8 != _SYSCALL_STOP:
                raise OSError(f"{procfs.named(self._thread)} was disturbed (status {status:#x})")
        result = int(_registers(self._thread)[_RAX])
        if result < 0:
            raise OSError(-result, f"system call {number}: {os.strerror(-result)}")
        return result

    def _await_status(self) -> int:
        """The death of a process's first thread is not reported while its others are traced."""
        pause = 0.00002
        while True:
            found, status = os.waitpid(self._thread, os.WNOHANG | _ALL_OF_THIS_THREAD)
            if found and os.WIFSTOPPED(status):
                return status
            if found or not procfs.is_alive(self._thread):
                raise ProcessLookupError("the process was killed")
            time.sleep(pause)
            pause = min(2 * pause, 0.002)

    def put_back(self) -> None:
        # Only from this kind of stop does the kernel restart the thread's own system call.
        _request(_INTERRUPT, self._thread)
        _request(_CONT, self._thread)
        _await_stop(self._thread, time.monotonic() + _STOP_WAIT)
        _request(_SETREGS, self._thread, data=self._saved)
        _request(_SETSIGMASK, self._thread, len(self._mask), self._mask)
        _request(_SETOPTIONS, self._thread, data=0)
