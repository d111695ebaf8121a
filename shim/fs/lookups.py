"""Follow a container's traced paths again, to learn which entries of which folders they met."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass

from warmpod.linux import syscalls, trees
from warmpod.shim.fs.tracer import Trace

# The kernel's own limit.
_MAX_LINKS = 40


@dataclass(slots=True)
class Lookup:
    """One name in one folder, as it is now."""

    status: os.stat_result | None
    # Where it points, if it is a link.
    target: str
    # The container first asked for it no earlier than this.
    since: int
    # Whether the container had another answer then: it was there and is gone, or the reverse.
    was_different: bool = False
    # When it was made, if it is a folder and its filesystem says.
    born: int = 0


def of(root: int, trace: Trace) -> dict[str, Lookup]:
    """By path in the container, with no link in it. Parents come before their children."""
    walker = _Walker(root)
    starts = [walker.follow("/", folder, 1 << 63) for folder in trace.working_folders]
    folders = {end for end, exists in starts if exists}
    for path, asked in trace.paths.items():
        tried = ("/",) if path.startswith("/") else folders
        ends = [walker.follow(folder, path, asked.since) for folder in tried]
        is_there = any(exists for _, exists in ends)
        if asked.was_missing if is_there else asked.was_found:
            for end in (end for end, exists in ends if exists == is_there and end in walker.seen):
                walker.seen[end].was_different = True
    # What the container put in a folder of its own has moved with any rename of that folder.
    in_own_folder = trace.changed | trace.names
    # The list grows meanwhile.
    for folder in walker.folders:
        names = in_own_folder if os.path.basename(folder) in trace.changed else trace.names
        for name in trees.existing(root, folder[1:] or ".", names.keys()):
            walker.follow(folder, name, names[name])
    return walker.seen


class _Walker:
    def __init__(self, root: int) -> None:
        self._root = root
        self.seen: dict[str, Lookup] = {}
        self.folders = ["/"]

    def follow(self, start: str, path: str, since: int) -> tuple[str, bool]:
        """Where the path ends, and whether something is there."""
        here, pending, links = start.rstrip("/"), path.split("/")[::-1], 0
        while pending:
            if (name := pending.pop()) == "..":
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                # Its links mean something else to each process.
                if (step := f"{here}/{name}") == "/proc":
                    return step, True
                found = self.seen.get(step) or self._look(step, since)
                found.since = min(found.since, since)
                if not found.target:
                    if found.status is None or not stat.S_ISDIR(found.status.st_mode):
                        return step, found.status is not None
                    here = step
                elif (links := links + 1) > _MAX_LINKS:
                    return step, True
                else:
                    here = "" if found.target.startswith("/") else here
                    pending += found.target.split("/")[::-1]
        return here or "/", True

    def _look(self, path: str, since: int) -> Lookup:
        found = self.seen[path] = Lookup(None, "", since)
        with suppress(OSError):
            found.status = os.lstat(path[1:], dir_fd=self._root)
            if stat.S_ISLNK(found.status.st_mode):
                found.target = os.readlink(path[1:], dir_fd=self._root)
            elif stat.S_ISDIR(found.status.st_mode):
                self.folders.append(path)
                found.born = syscalls.birth_time(self._root, path[1:])
        return found
