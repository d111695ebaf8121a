"""Records which files a container opens on its volumes.

A fanotify mark on the container's own mount reports this container's accesses and no other's.
"""

import os
import select
import stat
from collections.abc import Iterable
from dataclasses import dataclass

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.linux import fanotify, processes, syscalls
from warmpod.linux.fanotify import ACCESS, CLOSE_NOWRITE, CLOSE_WRITE, MODIFY, ON_FOLDERS, OPEN
from warmpod.linux.parallel import Background
from warmpod.snapshot import inputs

MAX_FILES = 200_000

_WRITES = MODIFY | CLOSE_WRITE
_EVENTS = _WRITES | ACCESS | CLOSE_NOWRITE | OPEN | ON_FOLDERS
# Each event brings a descriptor, so one read must stay under the limit on those.
_BATCH = 256
# The kernel merges repeats of an event while it waits in the queue.
_LET_MERGE = 0.01


@dataclass
class Access:
    first: inputs.Stamp
    # With its device.
    inode: tuple[int, int]
    is_folder: bool
    events: int = 0
    # A folder's entries when it was first listed.
    names: set[str] | None = None

    @classmethod
    def of(cls, status: os.stat_result) -> "Access":
        inode = status.st_dev, status.st_ino
        return cls(inputs.stamp(status), inode, stat.S_ISDIR(status.st_mode))

    @property
    def is_read(self) -> bool:
        return bool(self.events & (ACCESS if self.is_folder else ACCESS | CLOSE_NOWRITE))

    @property
    def is_modified(self) -> bool:
        return bool(self.events & MODIFY)


class Watcher:
    def __init__(self, init: int, mounts: Iterable[str]) -> None:
        self._fd = fanotify.new_group(fanotify.UNLIMITED_QUEUE)
        self._stop = os.eventfd(0)
        # Paths as the container sees them.
        self.touched: dict[str, Access] = {}
        # Each as its device and inode.
        self.written: set[tuple[int, int]] = set()
        # For those that it changed: the size and modification time that it left them with.
        self.left: dict[tuple[int, int], tuple[int, int]] = {}
        # The paths that a process outside the container's tree may have opened, as a hook is.
        # True for each that it wrote.
        self.visited: dict[str, bool] = {}
        self._init, self._members = init, {init}
        self.notes_visitors = False
        for mount in mounts:
            try:
                fanotify.mark(self._fd, init, mount, _EVENTS)
            except OSError as error:
                detail = f"reads of {quoted(mount)} cannot be followed: {error}"
                raise SnapshotError(Reason.UNSUPPORTED, detail) from None
        self._reader: Background[None] | None = Background(self._read)

    def cancel(self) -> None:
        os.eventfd_write(self._stop, 1)

    def stop(self) -> None:
        """Read the last events. Raises if any was lost."""
        if reader := self._reader:
            self._reader = None
            os.eventfd_write(self._stop, 1)
            reader.result()

    def _read(self) -> None:
        with syscalls.closing(self._fd):
            while True:
                select.select([self._fd, self._stop], [], [])
                stopping = select.select([self._stop], [], [], _LET_MERGE)[0]
                self._drain()
                if stopping:
                    return

    def _drain(self) -> None:
        while True:
            try:
                batch = fanotify.read(self._fd, _BATCH)
            except BlockingIOError:
                return
            except OSError as error:
                detail = f"a file that the container opened could not be followed: {error}"
                raise SnapshotError(Reason.FILES_NOT_SAVED, detail) from None
            if self.notes_visitors:
                self._members.update(processes.tree(self._init))
            for events, fd, pid in batch:
                with syscalls.closing(fd):
                    self._note(events, fd, pid)

    def _note(self, events: int, fd: int, pid: int) -> None:
        status, path = os.fstat(fd), os.readlink(syscalls.through(fd))
        if events & _WRITES:
            self.written.add((status.st_dev, status.st_ino))
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return
        path = path if status.st_nlink else path.removesuffix(processes.DELETED)
        if path not in self.touched:
            if len(self.touched) >= MAX_FILES:
                detail = f"the container opened more than {MAX_FILES} files on its volumes"
                raise SnapshotError(Reason.UNSUPPORTED, detail)
            self.touched[path] = Access.of(status)
        touch = self.touched[path]
        touch.events |= events
        inode = status.st_dev, status.st_ino
        # Writes through a mapping raise no event. They count if the file is new or was changed.
        is_own = inode in self.left or not touch.first[0]
        if events & MODIFY or (events & CLOSE_WRITE and is_own):
            self.left[inode] = status.st_size, status.st_mtime_ns
        if self.notes_visitors and pid not in self._members:
            self.visited[path] = self.visited.get(path, False) or bool(events & _WRITES)
        if stat.S_ISDIR(status.st_mode) and events & ACCESS and touch.names is None:
            touch.names = set(os.listdir(fd))
