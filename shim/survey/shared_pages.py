"""Memory that forked processes share with each other, and not with their parent.

CRIU shares a page again only between a parent and its child. Each of the others gets a copy.
"""

import mmap
import os
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from warmpod.api.units import format_size
from warmpod.linux import cgroups, memory_limits, procfs, syscalls
from warmpod.shim.survey.mappings import Inherited
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

# Any parent changes a few pages after a fork. A finding needs both of these, or a tight limit.
_LEAST_BYTES, _LEAST_SHARE = 32 << 20, 0.1
_CHUNK = 4096 * mmap.PAGESIZE
# Bits of an entry in /proc/PID/pagemap.
_FRAME, _EXCLUSIVE, _FILE, _PRESENT = (1 << 55) - 1, 1 << 56, 1 << 61, 1 << 63


def survey(pids: dict[int, int], areas: list[Inherited]) -> Iterator[Finding]:
    if len({area.pid for area in areas}) < 2:
        return
    # A process that has exited has given its memory back.
    with suppress(*procfs.GONE, KeyError), ExitStack() as stack:
        init = next(iter(pids.values()))
        enough = max(_LEAST_BYTES, _LEAST_SHARE * cgroups.memory(init))
        enough = min(enough, memory_limits.room(init) or enough)
        maps = {}
        for pid in pids.values():
            # A zombie has none.
            with suppress(*procfs.GONE):
                fd = os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)
                maps[pid] = stack.enter_context(syscalls.closing(fd))
        chunks: dict[int, set[int]] = {}
        for area in areas:
            for chunk in range(area.start // _CHUNK, -(-area.end // _CHUNK)):
                chunks.setdefault(chunk, set()).add(pids[area.pid])
        parents = {pid: int(procfs.status(pid)["PPid"]) for pid in maps}
        extra = 0
        for chunk, holders in chunks.items():
            pairs = [(maps[pid], maps.get(parents[pid])) for pid in holders]
            extra += _copies(chunk, pairs) * mmap.PAGESIZE
            if extra > enough:
                what = f"the container would need at least {format_size(extra)} more memory."
                yield finding("shared-pages", f"after a restore, {what}")
                return


def _copies(chunk: int, pairs: list[tuple[int, int | None]]) -> int:
    """Each pair is the page map of a process, and that of its parent if it is in the container."""
    size, seen, count = _CHUNK // mmap.PAGESIZE * 8, set[tuple[int, int]](), 0
    for own, parent in pairs:
        ours = os.pread(own, size, chunk * size).ljust(size, b"\0")
        theirs = (b"" if parent is None else os.pread(parent, size, chunk * size)).ljust(
            size, b"\0"
        )
        if ours == theirs:
            continue
        for place, (entry, above) in enumerate(
            zip(array("Q", ours), array("Q", theirs), strict=True)
        ):
            if entry & (_PRESENT | _EXCLUSIVE | _FILE) == _PRESENT and (entry ^ above) & _FRAME:
                count += 1
                seen.add((place, entry & _FRAME))
    return count - len(seen)
