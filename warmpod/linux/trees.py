"""Walk a folder that a pod can change meanwhile, without being led out of it."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from warmpod.linux.syscalls import closing, open_beneath, open_in_root, through

_VANISHED = (FileNotFoundError, NotADirectoryError)


class TooLarge(Exception):
    pass


def walk(root: int, start: str, limit: int) -> Iterator[tuple[str, os.stat_result]]:
    """Everything below `start`, parents first. It follows no link and enters no other mount."""
    pending, count = [start], 0
    device = os.fstat(root).st_dev
    while pending:
        folder = pending.pop()
        for name, status in entries(root, folder):
            if (count := count + 1) > limit:
                raise TooLarge
            path = name if folder == "." else f"{folder}/{name}"
            yield path, status
            if stat.S_ISDIR(status.st_mode) and status.st_dev == device:
                pending.append(path)


def entries(root: int, folder: str) -> Iterator[tuple[str, os.stat_result]]:
    try:
        fd = open_beneath(root, folder, os.O_RDONLY | os.O_DIRECTORY)
    except _VANISHED:
        return
    with closing(fd), os.scandir(fd) as listing:
        for entry in listing:
            try:
                yield entry.name, entry.stat(follow_symlinks=False)
            except _VANISHED:
                continue


def names(root: int, folder: str) -> list[str]:
    with closing(open_beneath(root, folder, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        return os.listdir(fd)


def status_of(root: int, path: str) -> os.stat_result | None:
    if path == ".":
        return os.fstat(root)
    try:
        with closing(open_beneath(root, path, os.O_PATH | os.O_NOFOLLOW)) as fd:
            return os.fstat(fd)
    except OSError as error:
        # Nothing lies beneath a link, wherever it leads.
        if isinstance(error, _VANISHED) or error.errno == errno.ELOOP:
            return None
        raise


def small_file(root: int, path: str, most: int) -> bytes:
    """Its content, as a process whose root that is would read it. Empty if it is no such file."""
    with suppress(OSError), closing(open_in_root(root, path, os.O_PATH)) as place:
        status = os.fstat(place)
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= most:
            with open(through(place), "rb") as file:
                return file.read(most)
    return b""


def ancestors(path: str) -> Iterator[str]:
    """The folders above a relative path, nearest first, without the root."""
    while path := os.path.dirname(path):
        yield path
