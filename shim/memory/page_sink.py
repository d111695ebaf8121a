"""Take CRIU's pages off its hands while it dumps, so that the pause is short.

CRIU splices pages into each image on one thread. Here the image is a pipe, which passes pages on
without a copy, and several threads write them to files of their own.
"""

import fcntl
import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from warmpod.lifecycle import steps
from warmpod.lifecycle.steps import Step
from warmpod.linux import parallel
from warmpod.linux.syscalls import closing
from warmpod.shim.memory.spans import STRIPE, Pages
from warmpod.shim.oci import images

_MAX_FILES = 16
# Later images are ordinary files.
_PIPES = 96


class PageSink:
    def __init__(self, folder: str, scratch: str, is_unwanted: Callable[[], bool]) -> None:
        """Once `is_unwanted`, pages are thrown away, so that the dump ends soon."""
        self._folder, self._scratch, self._is_unwanted = folder, scratch, is_unwanted
        self._files = min(parallel.cores(), _MAX_FILES)
        self._streams: dict[int, _Stream] = {}

    def pages(self, number: int) -> Pages:
        """Afterwards CRIU's folder has no such image."""
        if number in self._streams:
            return Pages(self._streams[number].paths)
        moved = os.path.join(self._scratch, str(number))
        with suppress(FileNotFoundError):
            os.rename(images.pages_path(self._folder, number), moved)
        return Pages([moved])

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leave it before the thaw: a page in a pipe is still the process's own, and can change."""
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        pipes = {self._pipe(number): number for number in range(1, _PIPES + 1)}
        with closing(os.eventfd(0)) as stop:
            watcher = parallel.Background(lambda: self._watch(pipes, stop))
            for fd, number in pipes.items():
                # Not a named pipe, whose open would hang CRIU for good if this process died.
                # Two numbers, which no other process will both have by chance.
                here = f"/proc/{os.getpid()}/task/{watcher.thread_id}/fd/{fd}"
                os.symlink(here, images.pages_path(self._folder, number))
            try:
                yield
            finally:
                os.eventfd_write(stop, 1)
                watcher.result()
                errors = [stream.finish() for stream in self._streams.values()]
                for fd, number in pipes.items():
                    os.unlink(images.pages_path(self._folder, number))
                    os.close(fd)
        if error := next(filter(None, errors), None):
            raise error

    def _pipe(self, number: int) -> int:
        os.mkfifo(path := os.path.join(self._scratch, f"{number}.pipe"), 0o600)
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        os.unlink(path)
        return fd

    def _watch(self, pipes: dict[int, int], stop: int) -> None:
        waiting = select.poll()
        for fd in (*pipes, stop):
            waiting.register(fd, select.POLLIN)
        while ready := [fd for fd, _ in waiting.poll() if fd != stop]:
            for fd in ready:
                waiting.unregister(fd)
                base = os.path.join(self._scratch, str(pipes[fd]))
                paths = [f"{base}.{n}" for n in range(self._files)]
                if not self._streams:
                    steps.begin(Step.DUMP_PAGES)
                self._streams[pipes[fd]] = _Stream(fd, paths, self._is_unwanted)


class _Stream:
    def __init__(self, pipe: int, paths: list[str], is_unwanted: Callable[[], bool]) -> None:
        self._pipe, self.paths, self._is_unwanted = pipe, paths, is_unwanted
        self._turn, self._next = threading.Lock(), 0
        self._error: OSError | None = None
        os.set_blocking(pipe, True)
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, STRIPE)
        self._workers = [parallel.Background(self._work) for _ in paths]

    def finish(self) -> OSError | None:
        for worker in self._workers:
            worker.result()
        return self._error

    def _work(self) -> None:
        try:
            self._copy()
        except OSError as error:
            self._error = error
        # CRIU must get to its end, to take its code out of the processes again.
        with closing(os.open(os.devnull, os.O_WRONLY)) as nowhere:
            while os.splice(self._pipe, nowhere, STRIPE):
                pass

    def _copy(self) -> None:
        taken, given = os.pipe()
        with closing(taken), closing(given):
            fcntl.fcntl(given, fcntl.F_SETPIPE_SZ, STRIPE)
            while not self._is_unwanted():
                with self._turn:
                    (row, file), size = divmod(self._next, len(self.paths)), 0
                    self._next += 1
                    while size < STRIPE and (count := os.splice(self._pipe, given, STRIPE - size)):
                        size += count
                if not size:
                    return
                with closing(os.open(self.paths[file], os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
                    at, end = row * STRIPE, row * STRIPE + size
                    while at < end:
                        at += os.splice(taken, fd, end - at, offset_dst=at)
