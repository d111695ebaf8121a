"""What sending and fetching share: threads, retries, progress, and a log to resume from."""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import tenacity

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.linux import atomicfile, parallel
from warmpod.store.local import Store
from warmpod.transfer.backends.interface import THREADS, Blob
from warmpod.transfer.blobs import Advance

# Called from any thread, with the bytes done and the total.
Progress = Callable[[int, int], None]

# The folders of unfinished fetches and uploads. A fetch has a folder ID and a log ID.log.
INCOMING, OUTGOING, LOG = "incoming", "outgoing", ".log"
_KEPT_FOR = 86400
BACKOFF = tenacity.wait_exponential(multiplier=0.2, exp_base=5, max=3)


class Log:
    """A locked, append-only file that records which blobs are done."""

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


def sweep(settings: Settings) -> None:
    """Remove the fetches and uploads that have not been resumed for a day."""
    for folder in (INCOMING, OUTGOING):
        sweep_folder(settings, folder, _KEPT_FOR)


def sweep_folder(settings: Settings, folder: str, age: float) -> None:
    for entry in list(os.scandir(Store(settings.store_dir).own_folder(folder))):
        with suppress(BlockingIOError, FileNotFoundError):
            if entry.is_file() and (not age or entry.stat().st_mtime < time.time() - age):
                with log_at(entry.path, wait=False):
                    discard(entry.path)


def discard(log_path: str) -> None:
    """Remove a log, and the folder of a fetch that it describes."""
    shutil.rmtree(log_path.removesuffix(LOG), ignore_errors=True)
    atomicfile.remove(log_path)


class _Cancelled(Exception):
    """Another blob has failed."""


def is_transient(error: BaseException) -> bool:
    return isinstance(error, SnapshotError) and error.reason is Reason.STORE_UNAVAILABLE


def run(
    move: Callable[[Blob, Advance], None],
    blobs: Sequence[Blob],
    done: int,
    total: int,
    progress: Progress,
) -> None:
    """Move the blobs in parallel. A blob that fails after its retries cancels the others."""
    lock, failures = threading.Lock(), list[Exception]()

    @tenacity.retry(
        retry=tenacity.retry_if_exception(is_transient),
        wait=BACKOFF,
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    def attempt(blob: Blob) -> None:
        counted = 0

        def advance(size: int) -> None:
            nonlocal counted, done
            if failures and size >= 0:
                raise _Cancelled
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
