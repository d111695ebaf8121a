"""Gives running processes their dropped pages back: one block at a fault, and all at a wake."""

import mmap
import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from warmpod.linux import parallel, syscalls, userfault
from warmpod.linux.userfault import Message, MessageKind
from warmpod.shim.memory.reader import Reader
from warmpod.shim.sleep.extents import Extent, Extents
from warmpod.snapshot.memory_map import MAX_STEP

_PAGE = mmap.PAGESIZE
_SO_SNDBUFFORCE = 32
# A thread that goes from fault to fault slows the loading down, and OpenMP's other threads spin
# while they wait for it. So at a wake, faults wait this long for all of the memory to be back.
_HEAD_START, _POLL = 0.5, 0.005
# Once the last descriptor of a userfaultfd is closed, missing pages read as zeros. So a second
# process keeps them open, unread in the socket that is its stdout. If its stdin closes without a
# line, the worker has died. It lies in the container's cgroups, so it outlives a kill of warmpod's.
_GUARD = """trap '' HUP INT TERM
read line || while kill -9 "$0"; do sleep 0.05; done"""


class _OpenPacks:
    """A Layout for the Reader, in which a pack's number is its descriptor."""

    path = "of this sleep"

    def pack(self, number: int) -> str:
        return syscalls.through(number)


def new_reader() -> Reader:
    return Reader(cast(Any, _OpenPacks()), lambda _: None, lambda: None)


class Pager(ExitStack):
    """`need_wake` is called with the cause if the sleep must end."""

    def __init__(self, init: int, need_wake: Callable[[str], None]) -> None:
        super().__init__()
        self._need_wake = need_wake
        # By userfaultfd.
        self._missing: dict[int, Extents] = {}
        self._changed = threading.Condition()
        self._copies = 0
        self._faults_wait_until = 0.0
        self._is_reading = self._is_dropping = False
        self._failure: Exception | None = None
        self._ready = self.enter_context(select.epoll())
        self._stop = self.enter_context(syscalls.closing(os.eventfd(0)))
        self._ready.register(self._stop, select.EPOLLIN)
        self._exit = self.enter_context(syscalls.closing(os.pidfd_open(init)))
        self._ready.register(self._exit, select.EPOLLIN | select.EPOLLONESHOT)
        self._to_guard, theirs = socket.socketpair()
        self.enter_context(self._to_guard)
        # Nobody reads it, and each process takes a message. If it does fill up, the wake fails.
        self._to_guard.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 32 << 20)
        self._to_guard.setblocking(False)
        with theirs:
            self.guard = subprocess.Popen(
                ["sh", "-c", _GUARD, str(init)],
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._server = threading.Thread(target=self._serve, daemon=True)
        self._server.start()
        self.callback(self._end)

    def adopt(self, fd: int, missing: Extents) -> None:
        with self._changed:
            self._missing[fd] = missing
        self._ready.register(fd, select.EPOLLIN)
        socket.send_fds(self._to_guard, [b"\0"], [fd])

    @contextmanager
    def dropping(self, fd: int, extents: list[Extent]) -> Iterator[None]:
        """Around the madvise calls of a held process. Another process's faults wait meanwhile."""
        with self._changed:
            self._is_dropping = True
        try:
            yield
        finally:
            # Even after a failure: a page that is still there is never overwritten.
            with self._changed:
                for extent in extents:
                    self._missing[fd].add(extent)
                self._is_dropping = False

    def load_all(self, threads: int) -> None:
        own = threading.local()

        def load(job: tuple[int, Extent]) -> None:
            if not hasattr(own, "reader"):
                own.reader = new_reader()
            self._load(own.reader, *job)

        self._faults_wait_until = time.monotonic() + _HEAD_START
        # A process may fork or move its memory meanwhile, which leaves some for another round.
        while jobs := self._first_of_each_block():
            if self._failure:
                raise self._failure
            parallel.each(load, jobs, threads)
        self._faults_wait_until = 0
        if self._failure:
            raise self._failure

    def _first_of_each_block(self) -> list[tuple[int, Extent]]:
        jobs: dict[tuple[int, int], tuple[int, Extent]] = {}
        with self._changed:
            for fd, missing in self._missing.items():
                for extent in missing:
                    jobs.setdefault((fd, id(extent.block)), (fd, extent))
        return list(jobs.values())

    def _load(self, reader: Reader, fd: int, near: Extent) -> None:
        """Supply what is still missing of that extent's block."""

        def missing() -> list[Extent]:
            with self._changed:
                around = self._missing[fd].within(near.start - MAX_STEP, near.end + MAX_STEP)
            return [extent for extent in around if extent.block is near.block]

        for source, _ in reader.verified([near.block] if missing() else []):
            with self._copying():
                for extent in missing():
                    self._copy(fd, source, extent)

    def _copy(self, fd: int, source: int, extent: Extent) -> None:
        at = extent.start
        try:
            while at < extent.end:
                done = userfault.copy(
                    fd, source + extent.offset + at - extent.start, at, extent.end
                )
                if not done:
                    break
                at += done
        except ProcessLookupError:
            # It has exited, or become another program.
            with self._changed:
                self._missing[fd] = Extents()
        with self._changed:
            self._missing[fd].remove(extent.start, at)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """A process goes on with its munmap as soon as that message is read.

        A copy that was planned before then would write stale bytes, so the two exclude each other.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._is_reading)
            self._copies += 1
        try:
            yield
        finally:
            with self._changed:
                self._copies -= 1
                self._changed.notify_all()

    def _serve(self) -> None:
        reader = new_reader()
        faults: list[tuple[int, int]] = []
        try:
            while self._stop not in (ready := dict(self._ready.poll(_POLL if faults else None))):
                if ready.pop(self._exit, 0):
                    # The runtime is about to remove the container's cgroups.
                    self.guard.kill()
                for fd in ready:
                    faults += [(fd, page) for page in self._read_faults(fd)]
                while faults and time.monotonic() >= self._faults_wait_until:
                    self._answer(reader, *faults.pop(0))
        except Exception as error:  # noqa: BLE001 - the wake raises it, and the container is killed
            self._failure = error
            self._need_wake("a page could not be read back")

    def _read_faults(self, fd: int) -> list[int]:
        faults = []
        with self._changed:
            self._is_reading = True
            try:
                self._changed.wait_for(lambda: not self._copies)
                for message in userfault.messages(fd):
                    if message.kind == MessageKind.FAULT:
                        faults.append(message.second - message.second % _PAGE)
                    else:
                        self._follow(self._missing[fd], message)
            finally:
                self._is_reading = False
                self._changed.notify_all()
        return faults

    def _follow(self, missing: Extents, event: Message) -> None:
        if event.kind == MessageKind.FORK:
            self.adopt(event.first, Extents(missing))
            # Nothing tells when a child has gone, so their descriptors would pile up.
            self._need_wake("it started a process")
        elif event.kind == MessageKind.REMAP:
            missing.move(event.first, event.second, event.third)
        elif event.kind == MessageKind.UNMAP:
            missing.unmap(event.first, event.second)
        else:
            missing.remove(event.first, event.second)

    def _answer(self, reader: Reader, fd: int, page: int) -> None:
        with self._changed:
            stored = self._missing[fd].within(page, page + _PAGE)
            if not stored and not self._is_dropping:
                # The process may have been killed while it waited.
                with suppress(ProcessLookupError):
                    userfault.zero(fd, page)
        if stored:
            self._load(reader, fd, stored[0])
        userfault.wake(fd, page)

    def _end(self) -> None:
        """If pages are still missing, the guard kills the container."""
        os.eventfd_write(self._stop, 1)
        self._server.join()
        assert self.guard.stdin
        if any(self._missing.values()):
            self.guard.stdin.close()
        else:
            self.guard.communicate(b"\n")
        for fd in self._missing:
            os.close(fd)
