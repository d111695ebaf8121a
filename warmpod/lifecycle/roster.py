"""Which workers a container has. Each locks a file of its own for as long as it lives.

The lock is a POSIX lock, so a worker's children do not inherit it.
"""

import fcntl
import os
import signal
from collections.abc import Collection, Iterator
from contextlib import suppress

from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile, syscalls

_PREFIX = "worker"


def join(folder: StateDir, command: str) -> None:
    """The file is locked before it has its name, and stays open."""
    draft = folder.at(f"new-{_PREFIX}.{os.getpid()}")
    fcntl.lockf(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    os.rename(draft, folder.at(f"{_PREFIX}.{command}.{os.getpid()}"))


def pids(folder: StateDir, commands: Collection[str]) -> list[int]:
    return [pid for path, pid in _files(folder, commands) if _is_held(path)]


def kill(folder: StateDir, commands: Collection[str]) -> None:
    for path, pid in _files(folder, commands):
        # If the lock is still held after the pidfd is made, the pid is still that worker's.
        with suppress(ProcessLookupError), syscalls.closing(os.pidfd_open(pid)) as handle:
            if _is_held(path):
                signal.pidfd_send_signal(handle, signal.SIGKILL)


def _files(folder: StateDir, commands: Collection[str]) -> Iterator[tuple[str, int]]:
    # The container may have been removed.
    with suppress(FileNotFoundError):
        for name in os.listdir(folder.path):
            words = name.split(".")
            if words[0] == _PREFIX and words[1] in commands:
                yield folder.at(name), int(words[2])


def _is_held(path: str) -> bool:
    try:
        with syscalls.closing(os.open(path, os.O_RDONLY)) as fd:
            fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    atomicfile.remove(path)
    return False
