"""Work out what on a volume must be unchanged for a snapshot to be current.

Each function raises if someone else has changed it already, since the container used it.
"""

import os
import stat
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.linux import trees
from warmpod.shim.fs.usage import FileUse
from warmpod.shim.fs.watcher import MAX_FILES
from warmpod.snapshot import inputs
from warmpod.snapshot.inputs import Input, Use
from warmpod.snapshot.volumes import Volume


def of_files(root: int, usage: FileUse, skip: Container[str] = ()) -> Iterator[Input]:
    for path, touch in usage.touched.items():
        if touch.is_folder or path in skip or usage.ignores(path):
            continue
        status = trees.status_of(root, path)
        if status is None:
            is_current = touch.inode in usage.written
        elif usage.has_written(status):
            is_current = usage.volume.is_scratch or usage.is_as_left(path, status)
        else:
            is_current = inputs.stamp(status) == touch.first
        if not is_current:
            raise changed(usage.volume, path)
        if status and stat.S_ISREG(status.st_mode):
            use = Use.WRITTEN if usage.is_log(path) else Use.READ
            yield Input(os.fsencode(path), use, inputs.stamp(status), "", inputs.rights(status))


def of_listings(root: int, usage: FileUse, folders: Iterable[str]) -> Iterator[Input]:
    for path in folders:
        touch, status = usage.touched[path], trees.status_of(root, path)
        if status is None:
            raise changed(usage.volume, path)
        names = touch.names or set()
        if inputs.stamp(status) != touch.first:
            before, names = names, set(trees.names(root, path))
            for entry in (os.path.normpath(f"{path}/{name}") for name in before ^ names):
                now = trees.status_of(root, entry)
                if not usage.has_made(entry, now) and not (now and may_be_own(usage, entry, now)):
                    raise changed(usage.volume, path)
        checksum = inputs.checksum_of_names(names)
        yield Input(os.fsencode(path), Use.LISTED, inputs.stamp(status), checksum)


def may_be_own(usage: FileUse, path: str, status: os.stat_result) -> bool:
    """For a new link or directory. The kernel does not say who made one."""
    if stat.S_ISREG(status.st_mode) or usage.volume.read_only:
        return False
    if usage.volume.is_scratch or not inputs.matters(os.path.basename(path), status.st_mode):
        return True
    with inputs.opened(usage.volume) as root, suppress(OSError, trees.TooLarge):
        is_link = stat.S_ISLNK(status.st_mode)
        if is_link:
            target = os.path.join(
                usage.place, os.path.dirname(path), os.readlink(path, dir_fd=root)
            )
            path = usage.relative(os.path.normpath(target)) or path
        # By inode, because a file is often written under one name and kept under another.
        below = (entry for _, entry in trees.walk(root, path, MAX_FILES))
        files = [e for e in (trees.status_of(root, path), *below) if e and stat.S_ISREG(e.st_mode)]
        # own_files.py judges a directory without files.
        return any(map(usage.has_written, files)) or not (files or is_link)
    return False


def with_checksum(root: int, volume: Volume, item: Input, reader: inputs.InputsReader) -> Input:
    """A checksum of weights is slow, so it is taken once the source pod runs again."""
    if item.checksum or item.use is Use.WRITTEN:
        return item
    path = os.fsdecode(item.path)
    with suppress(FileNotFoundError):
        checksum = inputs.checksum(root, path, item.use, reader)
        if (status := trees.status_of(root, path)) and inputs.stamp(status) == item.stamp:
            return msgspec.structs.replace(item, checksum=checksum)
    raise changed(volume, path)


def changed(volume: Volume, path: str) -> SnapshotError:
    return SnapshotError(
        Reason.FILES_CHANGED, f"{quoted(volume.inside(path))} changed after the container read it"
    )
