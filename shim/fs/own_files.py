"""What start-up made for its own pod on a volume that pods share.

Only the next pod can show whether a new name is that pod's alone, so a doubt counts as a finding.
If the name is the same for all, the next pod finds it there, makes nothing, and is captured.
"""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import quoted
from warmpod.linux import procfs, trees
from warmpod.shim.fs.usage import FileUse
from warmpod.shim.net.peers import LEAST_DOWNLOAD
from warmpod.snapshot import inputs
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

# A larger file that has been closed counts as finished.
_SMALL = 4096
_KIND = "shared-file"
# As a UUID, a date, a time or a random id has.
_UNIQUE = re.compile(r"\d{4}-\d\d-\d\d|(?=[a-f]*\d)[0-9a-f]{6}|\d{4}", re.IGNORECASE)
_LOCK = re.compile(r"[._-]lock$|\.incomplete$")


class StartUpWrites(NamedTuple):
    # On the wall clock, in nanoseconds.
    began: int
    # The pod's name and UID.
    names: tuple[str, ...]
    has_fetched: bool
    # The directories that its processes work in or hold open, as the container sees them.
    held: set[str]


def held_directories(pids: list[int]) -> set[str]:
    found = set()
    for pid in pids:
        found |= procfs.open_paths(pid)
        with suppress(*procfs.GONE):
            found.add(os.readlink(f"/proc/{pid}/cwd"))
    return found


def findings(
    root: int, usage: FileUse, new: dict[str, os.stat_result], start: StartUpWrites
) -> list[Finding]:
    """`new` are the entries that were not on the volume when the container started."""
    found = dict(_new_entries(usage, new, start)) | dict(_held_files(root, usage, start))
    return [
        finding(_KIND, f"{deed} {quoted(usage.volume.inside(path))}, on a volume that pods share.")
        for path, deed in found.items()
        if not usage.ignores(path)
    ]


def _held_files(root: int, usage: FileUse, start: StartUpWrites) -> Iterator[tuple[str, str]]:
    """A restored pod would write at the same offset as the source pod."""
    for path in sorted(usage.held_to_overwrite):
        status, touch = trees.status_of(root, path), usage.touched[path]
        # Any cold pod would have opened a file that was there, and that this one has only read.
        is_untouched = status and status.st_ctime_ns < start.began and not touch.is_modified
        if not (is_untouched and touch.is_read | (path in usage.mapped)):
            yield path, "the container is writing to"


def _new_entries(
    usage: FileUse, new: dict[str, os.stat_result], start: StartUpWrites
) -> Iterator[tuple[str, str]]:
    opened = {path for path, touch in usage.touched.items() if not touch.is_folder}
    files = opened | {path for path, status in new.items() if not stat.S_ISDIR(status.st_mode)}
    filled = {folder for path in files for folder in trees.ancestors(path)}
    # A directory of nothing but lock files is meant to be shared.
    with_data = {up for path in files if not _LOCK.search(path) for up in trees.ancestors(path)}
    sizes = Counter[str]()
    for path, status in new.items():
        sizes[_top(path, new)] += status.st_size if usage.has_written(status) else 0
    for path, status in new.items():
        name, place = os.path.basename(path), f"{usage.place}/{path}"
        # Downloads and caches are named after their content.
        is_download = start.has_fetched and sizes[_top(path, new)] >= LEAST_DOWNLOAD
        may_be_hashed = is_download or "cache" in place.lower()
        if any(own in name for own in start.names):
            is_own = usage.has_written(status) or stat.S_ISDIR(status.st_mode)
        elif stat.S_ISDIR(status.st_mode):
            # A number may count runs, as in version_3. mkdtemp gives a directory this mode.
            is_numbered = any(map(str.isdigit, name))
            is_private = stat.S_IMODE(status.st_mode) == 0o700
            if (is_private and name.startswith("tmp")) or place in start.held:
                is_own = True
            elif path in filled:
                is_own = (is_numbered or is_private) and path in with_data and not may_be_hashed
            else:
                is_own = is_numbered or os.path.dirname(path) not in new
        else:
            is_unfinished = path in usage.appended or not (may_be_hashed or status.st_size > _SMALL)
            is_own = usage.has_written(status) and is_unfinished and _has_own_name(name, status)
        if is_own:
            yield path, "start-up may have made"


def _top(path: str, new: dict[str, os.stat_result]) -> str:
    """The highest new directory above it."""
    return min((up for up in trees.ancestors(path) if up in new), key=len, default=path)


def _has_own_name(name: str, status: os.stat_result) -> bool:
    if inputs.LOG_NAME.fullmatch(name) or _LOCK.search(name):
        return False
    # mkstemp gives a file this mode.
    is_temporary = name.startswith("tmp") and stat.S_IMODE(status.st_mode) == 0o600
    return is_temporary or bool(_UNIQUE.search(name))
