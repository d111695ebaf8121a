"""Snapshots that are being fetched. A restore reads one while its packs still arrive.

Each has a folder, `incoming/ID`, and a log beside it that the fetch keeps locked. After a heading,
a line START-END says that those bytes are authenticated and written. They count through the
snapshot's files, as `extents` lays them out. If the last line begins with !, the
fetch has failed, and the line says why. The log can outlast the folder.
"""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_duration
from warmpod.linux.syscalls import closing
from warmpod.snapshot import ondisk
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Layout
from warmpod.store import local

FOLDER, LOG = "incoming", ".log"
# Every range in a log begins at a multiple of this.
SEGMENT = 1 << 20
_POLL = 0.005
# Of the time that a restore has taken so far: how long it puts up with a stall, at the least.
_STALL_SHARE = 0.1


def range_line(start: int, end: int) -> str:
    return f"{start}-{end}"


def failure_line(failure: SnapshotError) -> str:
    return f"!{failure.reason.value} {' '.join(failure.detail.split())}"


def extents(manifest: Manifest) -> dict[str, tuple[int, int]]:
    """Where each file starts and ends among the snapshot's bytes, in that order."""
    found, end = {}, 0
    for name in sorted(manifest.files, key=lambda name: (travels_alone(manifest, name), name)):
        start = end + -end % SEGMENT if travels_alone(manifest, name) else end
        end = start + manifest.files[name].size
        found[name] = start, end
    return found


def travels_alone(manifest: Manifest, name: str) -> bool:
    """A save's packs and large files have blobs of their own, which the next save can use again."""
    is_large = ondisk.is_pack(name) or manifest.files[name].size >= 8 * SEGMENT
    return manifest.save is not None and is_large


class Received:
    def __init__(self, manifest: Manifest) -> None:
        size = max((end for _, end in extents(manifest).values()), default=0)
        self._segments = bytearray(-(-size // SEGMENT))

    def note(self, lines: Iterable[str]) -> None:
        for start, _, end in (line.partition("-") for line in lines):
            if start.isdigit() and end.isdigit():
                span = _segments(int(start), int(end))
                self._segments[span] = b"\1" * len(self._segments[span])

    def has(self, start: int, end: int) -> bool:
        return 0 not in self._segments[_segments(start, end)]


def _segments(start: int, end: int) -> slice:
    return slice(start // SEGMENT, -(-end // SEGMENT))


@contextmanager
def reading(final: str, staged: str) -> Iterator[tuple[Layout, int | None]]:
    """Keep a snapshot where it is, whether or not its fetch has ended. Also yields its open log.

    Raises the fetch's own error if it has failed.
    """
    log = None
    with ExitStack() as stack:
        with suppress(FileNotFoundError, SnapshotError):
            if staged and not os.path.exists(final):
                log = stack.enter_context(closing(os.open(staged + LOG, os.O_RDONLY)))
                stack.enter_context(local.reading(Layout(staged)))
                # The fetch may have moved it while we waited for the lock.
                final = staged if os.path.exists(staged) else final
        if log is not None:
            _require_no_failure(_new_lines(log, 0)[0])
        if final != staged:
            stack.enter_context(local.reading(Layout(final)))
        yield Layout(final), log if final == staged else None


def _new_lines(log: int, position: int) -> tuple[list[str], int]:
    """The whole lines from there on, and where they end."""
    new = os.pread(log, max(0, os.fstat(log).st_size - position), position)
    whole = new[: new.rfind(b"\n") + 1]
    return whole.decode(errors="replace").splitlines(), position + len(whole)


def _require_no_failure(lines: list[str]) -> None:
    if lines and lines[-1].startswith("!"):
        reason, _, detail = lines[-1][1:].partition(" ")
        raise SnapshotError(Reason(reason), detail)


def pack_waiter(
    log: int | None, manifest: Manifest, stall: float, until: float
) -> Callable[[int], None]:
    """Returns a function that waits for a pack. Any thread may call it."""
    return (lambda _: None) if log is None else _Follower(log, manifest, stall, until).wait


class _Follower:
    def __init__(self, log: int, manifest: Manifest, stall: float, until: float) -> None:
        self._log, self._stall, self._until = log, stall, until
        self._extents, self._received = extents(manifest), Received(manifest)
        self._lock, self._position, self._latest = threading.Lock(), 0, list[str]()
        self._began = self._advanced = time.monotonic()
        self._touched = 0

    def wait(self, pack: int) -> None:
        extent = self._extents.get(ondisk.pack_name(pack), (0, 0))
        while not self._received.has(*extent):
            with self._lock:
                has_ended = self._has_ended()
                self._catch_up()
                if self._received.has(*extent):
                    return
                # A fetch that has failed keeps its lock until the restores have left its folder.
                _require_no_failure(self._latest)
                if has_ended:
                    raise SnapshotError(Reason.STORE_UNAVAILABLE, "the snapshot's fetch broke off")
                self._require_progress()
            time.sleep(_POLL)

    def _has_ended(self) -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(self._log, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(self._log, fcntl.LOCK_UN)
            return True
        return False

    def _catch_up(self) -> None:
        status = os.fstat(self._log)
        # The fetch touches its log for every segment, though it writes a line only for a piece.
        if status.st_mtime_ns != self._touched:
            self._touched, self._advanced = status.st_mtime_ns, time.monotonic()
        lines, self._position = _new_lines(self._log, self._position)
        self._received.note(lines)
        self._latest = lines or self._latest

    def _require_progress(self) -> None:
        now = time.monotonic()
        if now - self._advanced > (limit := max(self._stall, _STALL_SHARE * (now - self._began))):
            detail = f"the snapshot's fetch has stalled for {format_duration(limit)}"
            raise SnapshotError(Reason.FETCH_TOO_SLOW, detail)
        if now > self._until:
            detail = "the snapshot's fetch has taken longer than a cold start"
            raise SnapshotError(Reason.FETCH_TOO_SLOW, detail)
