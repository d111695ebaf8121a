"""What sending and fetching share: threads, retries, progress, and a log to resume from."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import tenacity

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.linux import atomicfile, parallel
from warmpod.snapshot.ondisk import Layout
from warmpod.store import incoming
from warmpod.store.local import Store
from warmpod.transfer.backends.interface import THREADS
from warmpod.transfer.blobs import Advance

T = TypeVar("T")

# Called from any thread, with the bytes done and the total.
OnProgress = Callable[[int, int], None]

# The folders of unfinished fetches and uploads. A fetch has a folder ID and a log ID.log.
INCOMING, OUTGOING, LOG = incoming.FOLDER, "outgoing", incoming.LOG
_KEPT_FOR = 86400
BACKOFF = tenacity.wait_exponential(multiplier=0.2, exp_base=5, max=3)


class Log:
    """A locked, append-only file that records which parts are done."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        # A line without its end was cut short.
        *self.lines, rest = os.pread(fd, os.fstat(fd).st_size, 0).decode("latin-1").split("\n")
        os.ftruncate(fd, os.fstat(fd).st_size - len(rest))

    def add(self, line: str) -> None:
        os.write(self._fd, f"{line}\n".encode())

    def touch(self) -> None:
        os.utime(self._fd)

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


def sweep(settings: Settings) -> None:
    """Remove the fetches and uploads that have not been resumed for a day."""
    for folder in (INCOMING, OUTGOING):
        sweep_folder(settings, folder, _KEPT_FOR)


def sweep_folder(settings: Settings, folder: str, age: float) -> None:
    store = Store(settings.store_dir)
    for entry in list(os.scandir(store.own_folder(folder))):
        with suppress(BlockingIOError, FileNotFoundError):
            if entry.is_file() and (not age or entry.stat().st_mtime < time.time() - age):
                with log_at(entry.path, wait=False):
                    staged = Layout(entry.path.removesuffix(LOG))
                    if folder == OUTGOING or store.discard(staged, wait=False):
                        atomicfile.remove(entry.path)


class _Cancelled(Exception):
    """Another part has failed."""


def is_transient(error: BaseException) -> bool:
    return isinstance(error, SnapshotError) and error.reason is Reason.STORE_UNAVAILABLE


def run(
    move: Callable[[T, Advance], None],
    parts: Iterable[T],
    done: int,
    total: int,
    progress: OnProgress,
    threads: int = 0,
) -> None:
    """Move the parts in parallel. A part that fails after its retries cancels the others."""
    lock, has_failed = threading.Lock(), threading.Event()

    @tenacity.retry(
        retry=tenacity.retry_if_exception(is_transient),
        wait=BACKOFF,
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    def attempt(part: T) -> None:
        counted = 0

        def advance(size: int) -> None:
            nonlocal counted, done
            if has_failed.is_set() and size >= 0:
                raise _Cancelled
            with lock:
                counted, done = counted + size, done + size
                progress(done, total)

        try:
            advance(0)
            move(part, advance)
        except SnapshotError:
            advance(-counted)
            raise

    def work(part: T) -> None:
        try:
            attempt(part)
        except _Cancelled:
            return
        except Exception:
            has_failed.set()
            raise

    progress(done, total)
    parallel.each(work, parts, threads or THREADS)
