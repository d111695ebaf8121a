"""Notices a program that sets a sysctl, or reads its memory limit."""

import os
from collections.abc import Iterable

from warmpod.api.errors import quoted
from warmpod.linux import fanotify, mounts, syscalls
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

# Each event that is read costs an open. The first ones are those of the start-up.
_MOST_EVENTS = 1024


class _Opens:
    """The kernel queues the events, up to its own limit, until they are asked for."""

    def __init__(self, init: int, places: Iterable[str], event: int = fanotify.OPEN) -> None:
        self._fd = fanotify.new_group()
        self._is_complete = True
        for place in places:
            try:
                fanotify.mark(self._fd, init, place, event)
            except OSError:
                # Not every kernel lets these filesystems be watched.
                self._is_complete = False

    def _finish(self) -> list[tuple[int, str]]:
        """Each process that opened a file, and the file's path."""
        found: list[tuple[int, str]] = []
        with syscalls.closing(self._fd):
            for _ in range(_MOST_EVENTS):
                try:
                    _, fd, pid = fanotify.read(self._fd, 1)[0]
                except BlockingIOError:
                    return found
                except OSError:
                    # The file was of a process that has exited.
                    fd = -1
                self._is_complete &= fd >= 0
                if fd >= 0:
                    with syscalls.closing(fd):
                        found.append((pid, os.readlink(syscalls.through(fd))))
        self._is_complete = False
        return found


class SysctlWrites(_Opens):
    def __init__(self, init: int) -> None:
        super().__init__(init, ["/proc"], fanotify.CLOSE_WRITE)

    def finish(self) -> list[Finding]:
        paths = (path for _, path in self._finish() if path.startswith("/proc/sys/"))
        return [finding("pod-state", f"the container has set {quoted(path)}.") for path in paths]


class LimitReads(_Opens):
    def __init__(self, init: int) -> None:
        table = mounts.newest_first(f"/proc/{init}/mountinfo")
        cgroups = (mount for mount in table if mount.filesystem.startswith("cgroup"))
        super().__init__(
            init, [m.path for m in cgroups if m.filesystem == "cgroup2" or "memory" in m.options]
        )

    def finish(self) -> bool:
        """Whether the program may know its memory limit."""
        names = [os.path.basename(path) for _, path in self._finish()]
        return not self._is_complete or any(name.startswith("memory.") for name in names)
