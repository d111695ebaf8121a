"""How a frozen container has used each of its volumes."""

import os
from dataclasses import dataclass, field

from warmpod.linux import processes
from warmpod.shim.fs.watcher import Access, Watcher
from warmpod.snapshot import inputs
from warmpod.snapshot.volumes import Volume


@dataclass
class Usage:
    """The use of one volume. Paths are relative to it."""

    volume: Volume
    place: str
    touched: dict[str, Access] = field(default_factory=dict)
    # Inodes, because a file is often written under one name and kept under another.
    written: set[int] = field(default_factory=set)
    held_for_writing: set[str] = field(default_factory=set)
    appended: set[str] = field(default_factory=set)
    mapped: set[str] = field(default_factory=set)

    def is_output(self, path: str) -> bool:
        """Whether the file is written and never read, as a log is."""
        touch = self.touched.get(path)
        if (touch and touch.is_read) or path in self.mapped:
            return False
        return path in self.appended or bool(touch and touch.is_modified)

    def relative(self, path: str) -> str | None:
        if path == self.place:
            return "."
        return path[len(self.place) + 1 :] if path.startswith(f"{self.place}/") else None


def locate(usages: list[Usage], path: str) -> tuple[Usage, str] | None:
    """The volume that holds a path of the container. `usages` come deepest mount first."""
    for usage in usages:
        if (relative := usage.relative(path)) is not None:
            return usage, relative
    return None


def of(
    volumes: tuple[Volume, ...], watcher: Watcher, files: list[processes.OpenFile]
) -> list[Usage]:
    usages = [Usage(volume, watcher.places[volume.destination]) for volume in volumes]
    usages.sort(key=lambda usage: len(usage.place), reverse=True)
    written = watcher.written | {(f.status.st_dev, f.status.st_ino) for f in files if f.writable}
    for usage in usages:
        device = os.stat(usage.volume.source).st_dev
        usage.written = {inode for owner, inode in written if owner == device}
    for path, touch in watcher.touched.items():
        if found := locate(usages, path):
            found[0].touched[found[1]] = touch
    for file in files:
        if file.status.st_nlink and (found := locate(usages, file.path)):
            usage, path = found
            usage.touched.setdefault(path, Access(inputs.stamp(file.status), is_folder=False))
            for paths, applies in (
                (usage.held_for_writing, file.writable),
                (usage.appended, file.appends),
                (usage.mapped, file.mapped),
            ):
                if applies:
                    paths.add(path)
    return usages
