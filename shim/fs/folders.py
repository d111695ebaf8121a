"""The directories of a volume in which a container may have looked something up.

fanotify reports only what is opened. It says nothing of a stat, of a link on the way, or of a miss.
So every name in these directories counts as an input. So does the absence of any other, unless the
agents can tell which names the program missed.
"""

import itertools
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.linux import mounts, parallel, trees
from warmpod.linux.syscalls import closing, open_in_root, through
from warmpod.shim.fs.dependencies import changed, may_be_own
from warmpod.shim.fs.usage import FileUse
from warmpod.snapshot import checksums, inputs
from warmpod.snapshot.inputs import Folder, Input, Use
from warmpod.snapshot.volumes import Volume

# Every directory of a volume with no more entries than this is checked.
SMALL_VOLUME = 1000
# How many entries of a larger one are searched for links, while the container starts.
MAX_SEARCH = 200_000


class Listing(NamedTuple):
    stamp: inputs.Stamp
    entries: dict[str, os.stat_result]


class Folders:
    """Made before the container starts."""

    def __init__(self, volume: Volume) -> None:
        self._volume, self._started = volume, time.time_ns()
        # Filled by `inputs`: the entries that the container may have made.
        self.new: dict[str, os.stat_result] = {}
        self._before: dict[str, Listing] = {}
        self._stop = threading.Event()
        counts = itertools.accumulate(self._search())
        self._is_small = all(count <= SMALL_VOLUME for count in counts)
        if not self._is_small:
            parallel.Background(lambda: all(count < MAX_SEARCH for count in counts))

    def cancel(self) -> None:
        self._stop.set()

    def _search(self) -> Iterator[int]:
        top, pending = os.path.realpath(self._volume.source), deque(["."])
        # Opening one of these would mount something on the node.
        automatic = {mount.path for mount in mounts.newest_first() if mount.filesystem == "autofs"}
        with inputs.opened(self._volume) as root:
            while pending and not self._stop.is_set():
                if listing := _listing(root, folder := pending.popleft()):
                    self._before[folder] = listing
                    found = _subfolders(folder, listing)
                    pending += (path for path in found if f"{top}/{path}" not in automatic)
                    yield len(listing.entries)

    def inputs(
        self, usage: FileUse, container: int, checks_names: bool
    ) -> Iterator[Folder | Input]:
        """Raises if someone else has changed one of the directories. The container is frozen."""
        self.cancel()
        before = self._before.copy()
        pending = sorted(before if self._is_small else _near(usage, before, container))
        with inputs.opened(self._volume) as root:
            for folder in pending:
                if usage.ignores(folder) or not (now := _listing(root, folder)):
                    continue
                if (earlier := before.get(folder)) and earlier.stamp != now.stamp:
                    self._require_unchanged(usage, folder, earlier, now, checks_names)
                if earlier or folder in self.new:
                    self._note_new(usage, folder, earlier, now)
                # What the container may have made must be there for a restored pod.
                if earlier or (len(pending) < MAX_SEARCH and now.stamp[3] > self._started):
                    known = {_join(folder, name) for name in (earlier.entries if earlier else ())}
                    pending += sorted(set(_subfolders(folder, now)) - known - set(pending))
                yield from described(root, usage, folder, now.entries, now.stamp)

    def _note_new(self, usage: FileUse, folder: str, before: Listing | None, now: Listing) -> None:
        for name in now.entries.keys() - (before.entries if before else ()):
            path, status = _join(folder, name), now.entries[name]
            # An agent notes the name of each directory that its process makes.
            is_others = before and _is_unasked(usage, name) and not usage.has_used(path)
            if _matters(usage, path, status) and not is_others:
                self.new[path] = status

    def _require_unchanged(
        self, usage: FileUse, folder: str, before: Listing, now: Listing, checks_names: bool
    ) -> None:
        """No program can set a change time back, so this also finds a change that was undone."""
        names = before.entries.keys() | now.entries.keys()
        pairs = {name: (before.entries.get(name), now.entries.get(name)) for name in sorted(names)}
        different = {name: pair for name, pair in pairs.items() if not _is_same(*pair)}
        for name, (old, new) in different.items():
            path, status = _join(folder, name), new or old
            assert status
            if not _matters(usage, path, status) or usage.has_made(path, new):
                continue
            is_unasked = not old and _is_unasked(usage, name)
            if is_unasked or not (checks_names or stat.S_ISLNK(status.st_mode)):
                continue
            # A file that was opened is compared by its content.
            is_opened = new and path in usage.touched and stat.S_ISREG(status.st_mode)
            if not is_opened and (old or not may_be_own(usage, path, status)):
                raise changed(self._volume, path)
        has_written = any(
            (os.path.dirname(path) or ".") == folder and usage.has_made(path, None)
            for path in usage.touched
        )
        if checks_names and not different and not has_written:
            raise changed(self._volume, folder)


def described(
    root: int,
    usage: FileUse,
    folder: str,
    entries: dict[str, os.stat_result],
    stamp: inputs.Stamp = (0, 0, 0, 0),
) -> Iterator[Folder | Input]:
    """The directory's entries, its links, and the files that were written under another name."""
    kept = {n: status for n, status in entries.items() if _matters(usage, _join(folder, n), status)}
    kinds = {os.fsencode(name): stat.S_IFMT(status.st_mode) for name, status in kept.items()}
    yield Folder(os.fsencode(folder), stamp, kinds, tuple(map(os.fsencode, entries.keys() - kept)))
    for name, status in kept.items():
        path, now = os.fsencode(_join(folder, name)), inputs.stamp(status)
        if stat.S_ISLNK(status.st_mode):
            with suppress(OSError):
                yield Input(path, Use.LINK, now, checksums.of_bytes(os.readlink(path, dir_fd=root)))
        elif usage.has_written(status) and os.fsdecode(path) not in usage.touched:
            yield Input(path, Use.READ, now, rights=inputs.rights(status))


def _is_unasked(usage: FileUse, name: str) -> bool:
    return usage.misses is not None and name not in usage.misses


def _matters(usage: FileUse, path: str, status: os.stat_result) -> bool:
    is_ours = path in usage.leads_to_mounts or usage.ignores(path)
    return not is_ours and inputs.matters(os.path.basename(path), status.st_mode)


def _is_same(old: os.stat_result | None, new: os.stat_result | None) -> bool:
    """A file may grow. A link or an empty flag that was made again can have the same inode."""
    if old is None or new is None or (old.st_ino, old.st_mode) != (new.st_ino, new.st_mode):
        return False
    is_marker = stat.S_ISLNK(new.st_mode) or not (old.st_size or new.st_size)
    return stat.S_ISDIR(new.st_mode) or not is_marker or old.st_ctime_ns == new.st_ctime_ns


def _near(usage: FileUse, before: dict[str, Listing], container: int) -> set[str]:
    """The directories on the way to what was opened, through links too."""
    used = {up for path in usage.touched for up in (path, *trees.ancestors(path))}
    places = {os.path.normpath(f"{usage.place}/{path}") for path in used}
    for folder, listing in before.items() if used else ():
        for name in (n for n, status in listing.entries.items() if stat.S_ISLNK(status.st_mode)):
            link = f"{usage.place}/{_join(folder, name)}"
            with suppress(OSError), closing(open_in_root(container, link, os.O_PATH)) as fd:
                if os.readlink(through(fd)) in places:
                    used |= {folder, *trees.ancestors(folder)}
    sought = (folder for folder in before if os.path.basename(folder) in (usage.misses or ()))
    return {".", *used, *sought}


def _listing(root: int, folder: str) -> Listing | None:
    with suppress(OSError):
        if (status := trees.status_of(root, folder)) and stat.S_ISDIR(status.st_mode):
            return Listing(inputs.stamp(status), dict(trees.entries(root, folder)))
    return None


def _subfolders(folder: str, listing: Listing) -> Iterator[str]:
    for name, status in listing.entries.items():
        if stat.S_ISDIR(status.st_mode) and inputs.matters(name, status.st_mode):
            yield _join(folder, name)


def _join(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}/{name}"
