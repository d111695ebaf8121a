"""Work out what on a volume must be unchanged for a snapshot to be current.

Each function raises if someone else has changed it already, since the container used it.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Set
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.linux import trees
from warmpod.shim.fs.usage import Usage
from warmpod.snapshot import checksums, inputs
from warmpod.snapshot.inputs import Folder, Input, Use, VolumeInputs
from warmpod.snapshot.volumes import Volume, VolumeKind

# A change through a descriptor, such as fchmod, is not reported, and may follow one that is.
_AFTERMATH_NS = 50_000_000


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
    last_change = max(usage.trace.changed.values(), default=0)
    for path in folders:
        touch, status = usage.touched[path], trees.status_of(root, path)
        if status is None:
            if usage.trace.changed.keys().isdisjoint(path.split("/")):
                raise changed(usage.volume, path)
            continue
        names = touch.names or set()
        if inputs.stamp(status) != touch.first:
            before, names = names, set(trees.names(root, path))
            is_later = status.st_ctime_ns > last_change + _AFTERMATH_NS
            if is_later or (before ^ names) - usage.trace.changed.keys():
                raise changed(usage.volume, path)
        checksum = inputs.checksum_of_names(names)
        yield Input(os.fsencode(path), Use.LISTED, inputs.stamp(status), checksum)


def with_lookups(known: VolumeInputs, usage: Usage, saved: Set[str] = frozenset()) -> VolumeInputs:
    """Add the links, the entries that were only looked at, and the names that were missing.

    The snapshot itself brings or removes the `saved` paths.
    """
    opened = {os.fsdecode(item.path) for item in known.inputs if item.use is not Use.LISTED}
    items, absent, allowed = [], defaultdict(list), defaultdict(list)
    for path in (*usage.looked_up, *saved):
        folder, name = os.path.split(path)
        if name in usage.trace.names and (path in saved or usage.looked_up[path].status):
            allowed[folder or "."].append(os.fsencode(name))
    folders = {}
    for path, lookup in usage.looked_up.items():
        if usage.ignores(path):
            continue
        if (status := lookup.status) and stat.S_ISDIR(status.st_mode):
            folders[path] = status
        if path in usage.leads_to_mounts or (path == "." and folders):
            continue
        if _was_changed(usage, path):
            raise changed(usage.volume, path)
        if path in saved or path in opened:
            continue
        if status:
            items.append(_as_input(usage, path, status))
        else:
            absent[os.path.dirname(path) or "."].append(os.fsencode(os.path.basename(path)))
    is_persistent = usage.volume.kind is VolumeKind.PERSISTENT
    return msgspec.structs.replace(
        known,
        inputs=(*known.inputs, *(item for item in items if item.use is not Use.FOUND)),
        found=tuple(item for item in items if item.use is Use.FOUND),
        folders=tuple(
            Folder(os.fsencode(path), inputs.stamp(status), (*absent[path],), (*allowed[path],))
            for path, status in folders.items()
        ),
        names=os.fsencode("/".join(usage.trace.names)) if folders else b"",
        inode=os.stat(usage.volume.source).st_ino if is_persistent else 0,
    )


def _as_input(usage: Usage, path: str, status: os.stat_result) -> Input:
    raw, stamp = os.fsencode(path), inputs.stamp(status)
    if target := usage.looked_up[path].target:
        return Input(raw, Use.LINK, stamp, checksums.of_bytes(os.fsencode(target)))
    if not stat.S_ISREG(status.st_mode) or os.path.basename(path) in usage.trace.appended:
        return Input(raw, Use.FOUND, stamp, facts=inputs.rights(status))
    if usage.has_written(status):
        return Input(raw, Use.READ, stamp, facts=inputs.rights(status))
    return Input(raw, Use.FOUND, stamp, facts=inputs.facts(status))


def _was_changed(usage: Usage, path: str) -> bool:
    """No program can set a change time back, so this also finds a change that was undone."""
    lookup, name = usage.looked_up[path], os.path.basename(usage.volume.inside(path))
    own = usage.trace.changed.get(name, 0)
    if (status := lookup.status) is None:
        above = usage.looked_up[os.path.dirname(path) or "."].status
        is_recent = above is not None and above.st_ctime_ns > lookup.since
        return lookup.was_different and is_recent and not own
    if status.st_ctime_ns <= lookup.since or name in usage.trace.appended:
        return False
    if stat.S_ISDIR(status.st_mode):
        is_new = lookup.was_different or lookup.born > lookup.since
        # A new entry sets both of a folder's times. A rename of the folder sets only one.
        return not own and (is_new or status.st_ctime_ns != status.st_mtime_ns)
    own = max(own, usage.written.get((status.st_dev, status.st_ino), 0))
    has_content = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    return has_content and status.st_ctime_ns > own + _AFTERMATH_NS


def with_checksum(root: int, volume: Volume, item: Input) -> Input:
    """A checksum of weights is slow, so it is taken once the source pod runs again."""
    if item.checksum or item.use is Use.WRITTEN:
        return item
    path = os.fsdecode(item.path)
    with suppress(FileNotFoundError):
        checksum = inputs.checksum(root, path, item.use)
        if (status := trees.status_of(root, path)) and inputs.stamp(status) == item.stamp:
            return msgspec.structs.replace(item, checksum=checksum)
    raise changed(volume, path)


def changed(volume: Volume, path: str) -> SnapshotError:
    return SnapshotError(
        Reason.FILES_CHANGED, f"{quoted(volume.inside(path))} changed after the container read it"
    )
