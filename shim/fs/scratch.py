"""Separate a container's changes to an emptyDir or /dev/shm from those of other containers."""

import os
import stat
from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.linux import trees
from warmpod.shim.fs import changes, dependencies, folders
from warmpod.shim.fs.changes import Writer
from warmpod.shim.fs.usage import FileUse
from warmpod.snapshot import inputs
from warmpod.snapshot.inputs import Folder, Input, Use, VolumeInputs
from warmpod.snapshot.volumes import Volume, VolumeKind

# The container waits while files that it may later overwrite are summed, smallest first.
SUM_BUDGET = 256 << 20

Statuses = dict[str, os.stat_result]


def _listing(root: int, volume: Volume) -> Statuses:
    try:
        return dict(trees.walk(root, ".", changes.MAX_ENTRIES))
    except trees.TooLarge:
        detail = f"{quoted(volume.destination)} holds more than {changes.MAX_ENTRIES} files"
        raise SnapshotError(Reason.FILES_NOT_SAVED, detail) from None


class Scratch:
    """A fresh volume holds only other containers' files. Otherwise all count as this one's."""

    def __init__(self, volume: Volume, is_fresh: bool) -> None:
        self.volume, self._is_fresh = volume, is_fresh
        self._sums: dict[str, str] = {}
        with inputs.opened(volume) as root:
            self._before = _listing(root, volume) if is_fresh else {}
            sizes = [(s.st_size, p) for p, s in self._before.items() if stat.S_ISREG(s.st_mode)]
            budget = SUM_BUDGET
            for size, path in sorted(sizes):
                if (budget := budget - size) < 0:
                    break
                self._sums[path] = inputs.checksum(root, path, Use.READ)

    def save(
        self, root: int, writer: Writer, usage: FileUse, mounts: Collection[str]
    ) -> VolumeInputs:
        now = _listing(root, self.volume)
        own = self._own(now, usage) if self._is_fresh else set(now)
        gone = [path for path in self._before if path not in now]
        remaining = {".", *(path for path, status in now.items() if stat.S_ISDIR(status.st_mode))}
        parents = {up for path in own for up in trees.ancestors(path)}
        for path in sorted(own | parents):
            writer.add(path)
        for path in gone:
            if (os.path.dirname(path) or ".") in remaining:
                writer.delete(path)
        consumed = [
            self._as_it_was(path)
            for path in (*own, *gone)
            if path in self._before and stat.S_ISREG(self._before[path].st_mode)
            if not usage.ignores(path)
        ]
        skip, mounted = {*own, *gone}, tuple(f"{mount}/" for mount in mounts)
        elsewhere = {path for path in usage.listed if f"{path}/".startswith(mounted)}
        read = (
            *dependencies.of_files(root, usage, skip),
            *dependencies.of_listings(root, usage, elsewhere),
            *self._listings(usage, set(usage.listed) - elsewhere, own, now),
        )
        results = {
            os.fsencode(path): (
                inputs.LOG
                if path in usage.appended and usage.is_output(path)
                else inputs.checksum(root, path, Use.READ)
            )
            for path in own
            if stat.S_ISREG(now[path].st_mode) and self.volume.kind is VolumeKind.EMPTY_DIR
        }
        known = VolumeInputs((*consumed, *read), tuple(map(os.fsencode, now)), results)
        return (
            known
            if self.volume.kind is VolumeKind.SHM
            else self._with_folders(known, root, usage, now)
        )

    def _with_folders(
        self, known: VolumeInputs, root: int, usage: FileUse, now: Statuses
    ) -> VolumeInputs:
        """What other containers had made before this one started, which it may have tested for."""
        before: dict[str, Statuses] = {
            path: {} for path, status in self._before.items() if stat.S_ISDIR(status.st_mode)
        }
        entries: dict[str, Statuses] = {".": {}, **before} if self._is_fresh else {}
        later: dict[str, list[bytes]] = defaultdict(list)
        for path in self._before.keys() | now.keys() if self._is_fresh else ():
            folder, name = os.path.dirname(path) or ".", os.path.basename(path)
            if path in self._before:
                entries[folder][name] = self._before[path]
            else:
                later[folder].append(os.fsencode(name))
        links, listed = [], []
        for folder in (folder for folder in entries if not usage.ignores(folder)):
            for item in folders.described(root, usage, folder, entries[folder]):
                if isinstance(item, Folder):
                    listed.append(replace(item, optional=(*item.optional, *later[folder])))
                elif item.use is Use.LINK and _is_kept(item, now):
                    links.append(item)
        return replace(known, inputs=(*known.inputs, *links), folders=tuple(listed))

    def _own(self, now: Statuses, usage: FileUse) -> set[str]:
        """A rename or a new folder leaves no event, so it counts as this container's."""
        inherited = {status.st_ino for status in self._before.values()}
        own = set()
        for path, status in now.items():
            old = self._before.get(path)
            if stat.S_ISDIR(status.st_mode):
                is_own = not old or inputs.rights(old) != inputs.rights(status)
            elif old and inputs.stamp(old) == inputs.stamp(status):
                is_own = False
            elif stat.S_ISREG(status.st_mode):
                moved = status.st_ino in inherited and (
                    not old or _content(old) == _content(status)
                )
                # A lock file can be made without being opened for writing.
                is_made = not old and not status.st_size and path in usage.touched
                is_own = usage.has_written(status) or moved or is_made
            else:
                is_own = True
            if is_own:
                own.add(path)
        return own

    def _as_it_was(self, path: str) -> Input:
        if path not in self._sums:
            raise SnapshotError(
                Reason.FILES_NOT_SAVED,
                f"the container changed {quoted(self.volume.inside(path))}, which another container"
                " had made and which is too large to compare",
            )
        stamp = (self._before[path].st_size, 0, 0, 0)
        return Input(os.fsencode(path), Use.READ, stamp, self._sums[path])

    def _listings(
        self, usage: FileUse, listed: set[str], own: set[str], now: Statuses
    ) -> list[Input]:
        """What other containers had put in each folder by the time that it was listed."""
        names: dict[str, set[str]] = {f: set() for f in listed if f == "." or f in self._before}
        for path in self._before.keys() | (now.keys() - own):
            folder, name = os.path.dirname(path) or ".", os.path.basename(path)
            if folder in names and (
                path in self._before or name in (usage.touched[folder].names or ())
            ):
                names[folder].add(name)
        return [
            Input(os.fsencode(folder), Use.LISTED, checksum=inputs.checksum_of_names(found))
            for folder, found in names.items()
        ]


def _is_kept(link: Input, now: Statuses) -> bool:
    return (status := now.get(os.fsdecode(link.path))) is not None and inputs.stamp(
        status
    ) == link.stamp


def _content(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns
