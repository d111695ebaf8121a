"""Work out which files on a volume must be unchanged for a snapshot to be current."""

import os
import stat
from collections.abc import Container, Iterator
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.linux import trees
from warmpod.linux.syscalls import closing, open_in_root, through
from warmpod.shim.fs.usage import Usage
from warmpod.snapshot import inputs
from warmpod.snapshot.inputs import Input, Use
from warmpod.snapshot.volumes import Volume, is_ignored

# Links are looked for in this many entries of a volume. Past it, only beside what was read.
MAX_SEARCH = 200_000


def of_files(
    root: int, usage: Usage, ignored: tuple[str, ...], skip: Container[str]
) -> list[Input]:
    found = []
    for path, touch in usage.touched.items():
        if touch.is_folder or path in skip or is_ignored(usage.volume.inside(path), ignored):
            continue
        status = trees.status_of(root, path)
        is_own = touch.first[1] in usage.written or bool(status and status.st_ino in usage.written)
        if not is_own and (status is None or inputs.stamp(status) != touch.first):
            raise _changed(usage.volume, path)
        if status and stat.S_ISREG(status.st_mode):
            use = Use.WRITTEN if usage.is_output(path) else Use.READ
            found.append(Input(os.fsencode(path), use, inputs.stamp(status)))
    return found


def of_listings(root: int, usage: Usage, ignored: tuple[str, ...]) -> Iterator[Input]:
    """The listed folders, except those that the container writes to, as other pods will too."""
    outputs = [path for path, touch in usage.touched.items() if touch.first[1] in usage.written]
    written_in = {os.path.dirname(path) or "." for path in outputs}
    written_below = (
        {".", *(up for path in outputs for up in trees.ancestors(path))} if outputs else ()
    )
    for path in listed(usage, ignored):
        if path in written_in or not (status := trees.status_of(root, path)):
            continue
        if inputs.stamp(status) != usage.touched[path].first and path not in written_below:
            raise _changed(usage.volume, path)
        yield Input(os.fsencode(path), Use.LISTED, inputs.stamp(status))


def listed(usage: Usage, ignored: tuple[str, ...]) -> list[str]:
    folders = (path for path, touch in usage.touched.items() if touch.is_folder and touch.is_read)
    return [path for path in folders if not is_ignored(usage.volume.inside(path), ignored)]


def of_links(
    root: int, container: int, usages: list[Usage], usage: Usage, started: int
) -> Iterator[Input]:
    """The kernel reports only where a path led. Any link to something read may have been used."""
    used = {
        os.path.normpath(os.path.join(other.place, step))
        for other in usages
        for path in other.touched
        for step in (path, *trees.ancestors(path))
    }
    near = {".", *(up for path in usage.touched for up in trees.ancestors(path))}
    for path, status in _links(root, near):
        target = _resolve(container, os.path.join(usage.place, path))
        is_near = bool(usage.touched) and (os.path.dirname(path) or ".") in near
        if target and target[0] in used:
            yield Input(os.fsencode(path), Use.LINK, inputs.stamp(status))
        elif target and target[1] and is_near and status.st_ctime_ns > started:
            # It may have led to the files that were read, before it was turned elsewhere.
            raise _changed(usage.volume, path)


def _links(root: int, near: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    if not stat.S_ISDIR(os.fstat(root).st_mode):
        return
    found = {}
    try:
        for path, status in trees.walk(root, ".", MAX_SEARCH):
            if stat.S_ISLNK(status.st_mode):
                found[path] = status
    except trees.TooLarge:
        for folder in near:
            for name, status in trees.entries(root, folder):
                if stat.S_ISLNK(status.st_mode):
                    found[os.path.normpath(os.path.join(folder, name))] = status
    yield from found.items()


def _resolve(container: int, path: str) -> tuple[str, bool] | None:
    with suppress(OSError), closing(open_in_root(container, path, os.O_PATH)) as fd:
        return os.readlink(through(fd)), stat.S_ISDIR(os.fstat(fd).st_mode)
    return None


def with_checksum(root: int, volume: Volume, item: Input) -> Input:
    """A checksum of weights is slow, so it is taken once the source pod runs again."""
    if item.checksum or item.use is Use.WRITTEN:
        return item
    path = os.fsdecode(item.path)
    with suppress(FileNotFoundError):
        checksum = inputs.checksum(root, path, item.use)
        if (status := trees.status_of(root, path)) and inputs.stamp(status) == item.stamp:
            return msgspec.structs.replace(item, checksum=checksum)
    raise _changed(volume, path)


def _changed(volume: Volume, path: str) -> SnapshotError:
    return SnapshotError(
        Reason.FILES_CHANGED, f"{quoted(volume.inside(path))} changed after the container read it"
    )
