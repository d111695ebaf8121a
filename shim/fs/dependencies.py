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
from warmpod.shim.fs.usage import Usage
from warmpod.snapshot import inputs
from warmpod.snapshot.inputs import Input, Use
from warmpod.snapshot.volumes import Volume


def of_files(root: int, usage: Usage, skip: Container[str] = ()) -> Iterator[Input]:
    for path, touch in usage.touched.items():
        if touch.is_folder or path in skip or usage.ignores(path):
            continue
        status = trees.status_of(root, path)
        is_own = touch.inode in usage.written or bool(status and usage.has_written(status))
        if not is_own and (status is None or inputs.stamp(status) != touch.first):
            raise changed(usage.volume, path)
        if status and stat.S_ISREG(status.st_mode):
            use = Use.WRITTEN if usage.is_log(path) else Use.READ
            yield Input(os.fsencode(path), use, inputs.stamp(status), "", inputs.rights(status))


def of_listings(root: int, usage: Usage, folders: Iterable[str]) -> Iterator[Input]:
    for path in folders:
        touch, status = usage.touched[path], trees.status_of(root, path)
        if status is None:
            raise changed(usage.volume, path)
        names = touch.names or set()
        if inputs.stamp(status) != touch.first:
            before, names = names, set(trees.names(root, path))
            for entry in (os.path.normpath(f"{path}/{name}") for name in before ^ names):
                now = trees.status_of(root, entry)
                # A new link or directory is taken to be the container's own.
                if not usage.has_made(entry, now) and (not now or stat.S_ISREG(now.st_mode)):
                    raise changed(usage.volume, path)
        checksum = inputs.checksum_of_names(names)
        yield Input(os.fsencode(path), Use.LISTED, inputs.stamp(status), checksum)


def with_checksum(root: int, volume: Volume, item: Input, reader: inputs.Reader) -> Input:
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
