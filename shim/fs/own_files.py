"""What start-up made for its own pod on a volume that pods share.

Only the next pod can show whether a new name is that pod's alone, so a doubt counts as a finding.
If the name is the same for all, the next pod finds it there, makes nothing, and is captured.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import quoted
from warmpod.linux import procfs, trees
from warmpod.shim.fs.usage import Usage
from warmpod.snapshot import inputs
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

_KIND = "shared-file"
# As a UUID, a date, a time or a random id has.
_UNIQUE = re.compile(r"\d{4}-\d\d-\d\d|(?=[a-f]*\d)[0-9a-f]{6}|\d{4}", re.IGNORECASE)
_LOCK = re.compile(r"[._-]lock$|\.incomplete$")


class StartUp(NamedTuple):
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
    root: int, usage: Usage, new: dict[str, os.stat_result], start: StartUp
) -> list[Finding]:
    """`new` are the entries that were not on the volume when the container started."""
    found = dict(_held_files(root, usage, start)) | dict(_new_entries(usage, new, start))
    return [
        finding(_KIND, f"{deed} {quoted(usage.volume.inside(path))}, on a volume that pods share.")
        for path, deed in found.items()
        if not usage.ignores(path)
    ]


def _held_files(root: int, usage: Usage, start: StartUp) -> Iterator[tuple[str, str]]:
    """A restored pod would write at the same offset as the source pod."""
    for path in sorted(usage.held_to_overwrite):
        status, touch = trees.status_of(root, path), usage.touched[path]
        # Any cold pod would have opened a file that was there, and that this one has only read.
        is_untouched = status and status.st_ctime_ns < start.began and not touch.is_modified
        if not (is_untouched and touch.is_read | (path in usage.mapped)):
            yield path, "the container is writing to"


def _new_entries(
    usage: Usage, new: dict[str, os.stat_result], start: StartUp
) -> Iterator[tuple[str, str]]:
    files = (path for path, touch in usage.touched.items() if not touch.is_folder)
    filled = {folder for path in files for folder in trees.ancestors(path)}
    for path, status in new.items():
        name, place = os.path.basename(path), f"{usage.place}/{path}"
        # Downloads and caches are named after their content.
        may_be_hashed = start.has_fetched or "cache" in place.lower()
        if any(own in name for own in start.names):
            is_own = path in filled or usage.has_written(status) or stat.S_ISDIR(status.st_mode)
        elif stat.S_ISDIR(status.st_mode):
            # A number may count runs, as in version_3. mkdtemp gives a directory this mode.
            is_numbered = any(map(str.isdigit, name))
            is_temporary = stat.S_IMODE(status.st_mode) == 0o700 and name.startswith("tmp")
            if path in filled:
                is_private = is_numbered or stat.S_IMODE(status.st_mode) == 0o700
                is_own = is_temporary or place in start.held or (is_private and not may_be_hashed)
            else:
                is_own = is_temporary or is_numbered or os.path.dirname(path) not in new
        else:
            is_own = usage.has_written(status) and _is_unfinished(usage, path, status)
            is_own = is_own and (path in usage.appended or not may_be_hashed)
        if is_own:
            yield path, "start-up may have made"


def _is_unfinished(usage: Usage, path: str, status: os.stat_result) -> bool:
    """Whether it is a file with a name of its own, which the program means to fill later."""
    name = os.path.basename(path)
    if inputs.LOG_NAME.fullmatch(name) or _LOCK.search(name):
        return False
    # mkstemp gives a file this mode.
    is_unique = bool(_UNIQUE.search(name)) or stat.S_IMODE(status.st_mode) == 0o600
    return is_unique and (path in usage.appended or not status.st_size)
