"""What sending and fetching share: threads, retries, progress, and a log to resume from."""

import fcntl
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tenacity

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.linux import parallel
from warmpod.transfer.backends.interface import THREADS, Blob
from warmpod.transfer.blobs import Advance

# Told the bytes that are done, and those that there are, from any thread.
Progress = Callable[[int, int], None]

BACKOFF = tenacity.wait_exponential(multiplier=0.2, exp_base=5, max=3)


class Log:
    """Lines that outlive a crash. Only one process at a time has it."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        # A line without its end was cut short.
        *self.lines, rest = os.pread(fd, os.fstat(fd).st_size, 0).decode("latin-1").split("\n")
        os.ftruncate(fd, os.fstat(fd).st_size - len(rest))

    def add(self, line: str) -> None:
        os.write(self._fd, f"{line}\n".encode())

    def clear(self) -> None:
        self.lines = []
        os.ftruncate(self._fd, 0)


@contextmanager
def log_at(path: str, wait: bool = True) -> Iterator[Log]:
    """Whoever holds the log may remove its file. Raises BlockingIOError unless `wait`."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.fstat(fd).st_nlink:
                yield Log(fd)
                return
        finally:
            os.close(fd)


class _Abandoned(Exception):
    """Another blob has failed."""


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, SnapshotError) and error.reason is Reason.STORE_UNAVAILABLE


def run(
    move: Callable[[Blob, Advance], None],
    blobs: Sequence[Blob],
    done: int,
    total: int,
    progress: Progress,
) -> None:
    """Move the blobs side by side. The first failure that a retry does not mend ends them all."""
    lock, failures = threading.Lock(), list[Exception]()

    @tenacity.retry(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=BACKOFF,
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    def attempt(blob: Blob) -> None:
        counted = 0

        def advance(size: int) -> None:
            nonlocal counted, done
            if failures and size >= 0:
                raise _Abandoned
            with lock:
                counted, done = counted + size, done + size
                progress(done, total)

        try:
            advance(0)
            move(blob, advance)
        except SnapshotError:
            advance(-counted)
            raise

    def move_or_record(blob: Blob) -> None:
        try:
            attempt(blob)
        except Exception as error:  # noqa: BLE001 - the first is raised below
            failures.append(error)

    progress(done, total)
    parallel.each(move_or_record, blobs, THREADS)
    if failures:
        raise failures[0]
