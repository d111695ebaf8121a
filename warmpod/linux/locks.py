"""flock. The kernel releases such a lock when its holder dies, however it does."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from warmpod.linux.syscalls import closing

_PAUSE = 0.002


def take(fd: int, *, shared: bool = False, patience: float = 0) -> bool:
    """False if another process still has the lock after `patience` seconds."""
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
        time.sleep(_PAUSE)


@contextmanager
def held(
    path: str, *, shared: bool = False, patience: float | None = None, create: bool = False
) -> Iterator[int]:
    """Raises BlockingIOError once `patience` has run out. Without it, this waits for ever."""
    with closing(os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o600)) as fd:
        if patience is None:
            fcntl.flock(fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        elif not take(fd, shared=shared, patience=patience):
            raise BlockingIOError(f"{path} is locked")
        yield fd
