"""Check a snapshot's inputs for the proxy. A check that must read much gets its own process."""

import os
import subprocess
import sys
from collections.abc import Callable

import msgspec

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.lifecycle.plan import Container
from warmpod.snapshot import checksums, inputs
from warmpod.store.checksum_cache import ChecksumCache

# Reading this much takes less time than starting a process does.
_INLINE_BYTES = 32 << 20
_FILES_AT_ONCE = 4
# The process outlasts the pod's patience, so that the next pod finds the checksums.
_TIMEOUT = 3600


class FreshnessCheck(msgspec.Struct, frozen=True):
    inputs: str
    container: Container
    ignored: tuple[str, ...]
    cache: str

    def run(self, of_file: Callable[[int], str], threads: int) -> str | None:
        container, saved = self.container, inputs.load(self.inputs)
        return inputs.first_change(
            saved,
            container.volumes,
            container.addresses,
            container.attempt > 0,
            self.ignored,
            inputs.InputsReader(of_file, threads),
        )


class _TooMuch(Exception):
    pass


def first_change(check: FreshnessCheck) -> str | None:
    cache, budget = ChecksumCache(check.cache), _INLINE_BYTES

    def if_quick(fd: int) -> str:
        nonlocal budget
        if found := cache.known(fd):
            return found
        if (budget := budget - os.fstat(fd).st_size) < 0:
            raise _TooMuch
        return checksums.of_file(fd)

    try:
        return check.run(if_quick, 1)
    except _TooMuch:
        command, order = [sys.executable, "-I", "-m", __name__], msgspec.json.encode(check)
        done = subprocess.run(command, input=order, capture_output=True, timeout=_TIMEOUT)
    if done.returncode:
        cause = printable(os.fsdecode(done.stderr).strip().rpartition("\n")[2])
        detail = f"the check of its files ended with status {done.returncode}: {cause}"
        raise SnapshotError(Reason.INTERRUPTED, detail)
    return done.stdout.decode() or None


def main() -> None:
    check = msgspec.json.decode(sys.stdin.buffer.read(), type=FreshnessCheck)
    cache = ChecksumCache(check.cache)
    sys.stdout.buffer.write((check.run(cache.of_file, _FILES_AT_ONCE) or "").encode())
    cache.prune()


if __name__ == "__main__":
    main()
