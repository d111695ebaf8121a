"""Checksums of the files on volumes, which the node works out once and then remembers."""

import fcntl
import os
import time
from contextlib import suppress

from warmpod.linux import atomicfile, parallel
from warmpod.linux.syscalls import closing
from warmpod.snapshot import checksums, inputs, origins

MAX_ENTRIES = 50_000
# A smaller file is read as quickly as its entry is.
_LEAST_SIZE = 256 << 10
_MAX_THREADS = 8
# In nanoseconds. A second write within one tick of the filesystem's clock leaves the same stamp.
_SECOND, _FINE_TICK = 10**9, 2 * 10**7
_CHECKSUM_LENGTH = len(checksums.of_bytes(b""))


class ChecksumCache:
    """One file for each entry, named after the stamp. A lost or torn entry costs only time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def known(self, fd: int) -> str | None:
        with suppress(OSError):
            found = atomicfile.read_text(self._entry(fd))
            return found if len(found) == _CHECKSUM_LENGTH and found.isalnum() else None
        return None

    def of_file(self, fd: int) -> str:
        before = os.fstat(fd)
        if before.st_size < _LEAST_SIZE:
            return checksums.of_file(fd)
        try:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            entry = os.open(self._entry(fd), os.O_WRONLY | os.O_CREAT, 0o600)
        except OSError:
            return _in_parallel(fd)
        with closing(entry):
            # Pods that start together wait for the first of them.
            fcntl.flock(entry, fcntl.LOCK_EX)
            if found := self.known(fd):
                return found
            tick = _FINE_TICK if before.st_ctime_ns % _SECOND else 2 * _SECOND
            is_settled = time.time_ns() - before.st_ctime_ns > tick
            found = _in_parallel(fd)
            if is_settled and inputs.stamp(os.fstat(fd)) == inputs.stamp(before):
                with suppress(OSError):
                    os.write(entry, found.encode())
            return found

    def prune(self) -> None:
        with suppress(FileNotFoundError):
            if len(entries := list(os.scandir(self._folder))) > MAX_ENTRIES:
                entries.sort(key=lambda entry: entry.stat().st_mtime)
                for entry in entries[: -MAX_ENTRIES // 2]:
                    os.unlink(entry)

    def _entry(self, fd: int) -> str:
        """Raises OSError if nothing tells the file from another with its stamp."""
        status = os.fstat(fd)
        parts: list[object] = [status.st_dev, *inputs.stamp(status)]
        if origins.is_built(fd) or origins.has_fixed_time(status):
            if not (medium := origins.medium(status)):
                raise FileNotFoundError("the file's disk has no sequence number")
            parts.append(medium)
        return os.path.join(self._folder, "-".join(map(str, parts)))


def _in_parallel(fd: int) -> str:
    offsets, threads = checksums.offsets(os.fstat(fd).st_size), min(parallel.cores(), _MAX_THREADS)
    return checksums.combine(parallel.each(lambda at: checksums.of_chunk(fd, at), offsets, threads))
