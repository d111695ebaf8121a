"""How a frozen container has used each of its volumes."""

import os
from dataclasses import dataclass, field

from warmpod.linux import processes, trees
from warmpod.shim.fs.watcher import Access, Watcher
from warmpod.snapshot import inputs
from warmpod.snapshot.volumes import Volume, is_ignored


@dataclass
class FileUse:
    """The use of one volume. Paths are relative to it."""

    volume: Volume
    place: str
    ignored: tuple[str, ...]
    # Inodes, because a file is often written under one name and kept under another.
    written: set[tuple[int, int]]
    # The size and modification time in which it left those that it changed.
    left: dict[tuple[int, int], tuple[int, int]]
    # The folders in it that lead to other volumes. The runtime makes those that are missing.
    leads_to_mounts: set[str] = field(default_factory=set)
    # The names that the container has looked for in vain, if they are known.
    misses: frozenset[str] | None = None
    touched: dict[str, Access] = field(default_factory=dict)
    held_for_writing: set[str] = field(default_factory=set)
    held_to_overwrite: set[str] = field(default_factory=set)
    appended: set[str] = field(default_factory=set)
    mapped: set[str] = field(default_factory=set)

    @property
    def listed(self) -> list[str]:
        folders = (path for path, touch in self.touched.items() if touch.names is not None)
        return [path for path in folders if not self.ignores(path)]

    def ignores(self, path: str) -> bool:
        return bool(self.ignored) and is_ignored(self.volume.inside(path), self.ignored)

    def has_written(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) in self.written

    def has_made(self, path: str, now: os.stat_result | None) -> bool:
        """Whether the container wrote the file that is at this path, or one that was."""
        touch = self.touched.get(path)
        return bool(now and self.has_written(now)) or bool(touch and touch.inode in self.written)

    def has_used(self, path: str) -> bool:
        """Whether it opened that path, or anything below it."""
        return any(f"{name}/".startswith(f"{path}/") for name in self.touched)

    def is_as_left(self, path: str, now: os.stat_result) -> bool:
        """For a file that the container opened to write: whether nobody else has changed it."""
        touch = self.touched[path]
        size, _, modified, _ = touch.first
        known = (self.left.get((now.st_dev, now.st_ino)), (size, modified))
        is_unread = not (touch.is_read or path in self.mapped)
        is_mapped = path in self.mapped and path in self.held_for_writing
        return is_unread or is_mapped or (now.st_size, now.st_mtime_ns) in known

    def is_log(self, path: str) -> bool:
        is_named_so = bool(inputs.LOG_NAME.fullmatch(self.volume.inside(path)))
        return self.is_output(path) and (path in self.appended or is_named_so)

    def is_output(self, path: str) -> bool:
        """Whether the file is written and never read."""
        touch = self.touched.get(path)
        if (touch and touch.is_read) or path in self.mapped:
            return False
        return path in self.appended or bool(touch and touch.is_modified)

    def relative(self, path: str) -> str | None:
        if path == self.place:
            return "."
        return path[len(self.place) + 1 :] if path.startswith(f"{self.place}/") else None


def locate(usages: list[FileUse], path: str) -> tuple[FileUse, str] | None:
    """The volume that holds a path of the container. `usages` come deepest mount first."""
    for usage in usages:
        if (relative := usage.relative(path)) is not None:
            return usage, relative
    return None


def of(
    places: dict[Volume, str],
    ignored: tuple[str, ...],
    watcher: Watcher,
    files: list[processes.OpenFile],
) -> list[FileUse]:
    held = {(f.status.st_dev, f.status.st_ino) for f in files if f.writable}
    written = watcher.written | held
    usages = [
        FileUse(volume, place, ignored, written, watcher.left) for volume, place in places.items()
    ]
    usages.sort(key=lambda usage: len(usage.place), reverse=True)
    for usage in usages:
        for inner in filter(None, map(usage.relative, places.values())):
            usage.leads_to_mounts.update((inner, *trees.ancestors(inner)) if inner != "." else ())
    for path, touch in watcher.touched.items():
        if found := locate(usages, path):
            found[0].touched[found[1]] = touch
    for file in files:
        if file.status.st_nlink and (found := locate(usages, file.path)):
            usage, path = found
            usage.touched.setdefault(path, Access.of(file.status))
            for paths, applies in (
                (usage.held_for_writing, file.writable),
                (usage.held_to_overwrite, file.writable and not file.appends),
                (usage.appended, file.appends),
                (usage.mapped, file.mapped),
            ):
                if applies:
                    paths.add(path)
    return usages
