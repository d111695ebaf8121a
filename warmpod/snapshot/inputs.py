"""The files on volumes that a snapshot depends on, and whether they are still the same."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec

from warmpod.api.errors import quoted
from warmpod.linux import atomicfile, parallel, trees
from warmpod.linux.syscalls import closing, open_beneath, through
from warmpod.snapshot import checksums, origins, supplied
from warmpod.snapshot.volumes import Volume, is_ignored, mounts_below

Stamp = tuple[int, int, int, int]
# In place of a checksum: the source pod only appends to this file, so any content will do.
LOG = "log"
LOG_NAME = re.compile(r".*\.log(\.[\w.-]+)?")


class Use(Enum):
    READ = "read"
    # Appended to and never read, as a log is. It only has to exist.
    WRITTEN = "written"
    LISTED = "listed"
    LINK = "link"


class Input(msgspec.Struct, frozen=True, array_like=True, gc=False):
    # Relative to the volume. Bytes, because a file name need not be text.
    path: bytes
    use: Use
    stamp: Stamp = (0, 0, 0, 0)
    checksum: str = ""
    # Its mode, owner and group.
    rights: tuple[int, ...] = ()


class Folder(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A folder in which the source pod may have looked something up."""

    path: bytes
    stamp: Stamp
    # The file type of each entry that it must have, and the names that it may have as well.
    entries: dict[bytes, int]
    optional: tuple[bytes, ...]


class VolumeInputs(msgspec.Struct, frozen=True):
    inputs: tuple[Input, ...] = ()
    # On a scratch volume: every path that the source pod had.
    known: tuple[bytes, ...] = ()
    # On a scratch volume: the checksum of each file that the source pod wrote, or LOG.
    results: dict[bytes, str] = {}
    folders: tuple[Folder, ...] = ()
    # With slashes between them: the only new names that matter in `folders`. None if all do.
    misses: bytes | None = None
    # The flags of each mount below the volume.
    mounts: dict[bytes, str] = {}
    # The checksum of each file that the kubelet wrote for the source pod alone.
    supplied: dict[bytes, str] = {}
    # That of an image volume, which stands for all its files.
    digest: str = ""


class InputsReader(NamedTuple):
    """How the checksums of files are taken, and of how many files at a time."""

    of_file: Callable[[int], str] = checksums.of_file
    threads: int = 1


_PLAIN = InputsReader()
_APPEARED = "has appeared"
Inputs = dict[str, VolumeInputs]
_Stamped = TypeVar("_Stamped", Input, Folder)


def save(path: str, inputs: Inputs) -> None:
    atomicfile.write_bytes(path, msgspec.msgpack.encode(inputs))


def load(path: str) -> Inputs:
    return msgspec.msgpack.decode(atomicfile.read_bytes(path), type=Inputs)


# An equal stamp means an untouched file: no program can set a change time. But see origins.py.
stamp: Callable[[os.stat_result], Stamp] = attrgetter(
    "st_size", "st_ino", "st_mtime_ns", "st_ctime_ns"
)

rights: Callable[[os.stat_result], tuple[int, ...]] = attrgetter("st_mode", "st_uid", "st_gid")


def matters(name: str, mode: int) -> bool:
    """Logs, sockets, pipes and these others come and go while nothing changes for a program."""
    is_plain = stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)
    is_passing = name in ("__pycache__", "lost+found") or name.startswith(".nfs")
    return is_plain and not is_passing and not LOG_NAME.fullmatch(name)


def opened(volume: Volume) -> AbstractContextManager[int]:
    return closing(os.open(volume.source, os.O_PATH))


def checksum_of_names(names: Iterable[str]) -> str:
    return checksums.of_bytes(b"/".join(sorted(map(os.fsencode, names))))


def checksum(root: int, path: str, use: Use, reader: InputsReader = _PLAIN) -> str:
    """Raises OSError unless the path is a file, folder or link, as its use implies."""
    with _place(root, path) as place:
        if use is Use.LINK:
            return checksums.of_bytes(os.readlink(b"", dir_fd=place))
        if use is Use.LISTED:
            return checksum_of_names(os.listdir(through(place)))
        # Checked before the open: opening a device or a pipe may act, or never return.
        if not stat.S_ISREG(os.fstat(place).st_mode):
            raise FileNotFoundError(path)
        with closing(os.open(through(place), os.O_RDONLY)) as fd:
            return reader.of_file(fd)


def first_change(
    inputs: Inputs,
    volumes: Sequence[Volume],
    addresses: Sequence[str],
    restarted: bool = False,
    ignored: tuple[str, ...] = (),
    reader: InputsReader = _PLAIN,
) -> str | None:
    """Describe an input that is no longer what the source pod saw."""
    used = [volume for volume in volumes if volume.destination in inputs]
    mounts = mounts_below(used) if any(known.mounts for known in inputs.values()) else {}
    for volume in used:
        known, below = inputs[volume.destination], mounts.get(volume.destination, {})
        for path, problem in _changes(volume, known, below, addresses, restarted, reader):
            shown = volume.inside(os.fsdecode(path))
            if problem != _APPEARED or not is_ignored(shown, ignored):
                return f"{quoted(shown)} {problem}"
    return None


def _changes(
    volume: Volume,
    known: VolumeInputs,
    mounts: dict[str, str],
    addresses: Sequence[str],
    restarted: bool,
    reader: InputsReader,
) -> Iterator[tuple[bytes, str]]:
    if known.digest and known.digest != origins.digest(volume):
        yield b".", "is another image"
    for path, flags in known.mounts.items():
        if mounts.get(os.fsdecode(path)) != flags:
            yield path, "is not mounted as it was"
    for path, wanted in known.supplied.items():
        if supplied.checksum(volume, os.fsdecode(path), addresses) != wanted:
            yield path, "has changed"
    with opened(volume) as root:
        items = list(_touched(root, known.inputs))
        if restarted and volume.is_scratch:
            # These list a new pod's volume. The wrapper checks what an earlier run has added.
            items = [item for item in items if item.use is not Use.LISTED]
        problems = parallel.each(lambda item: _change(root, item, reader), items, reader.threads)
        yield from (
            (i.path, problem) for i, problem in zip(items, problems, strict=True) if problem
        )
        for folder in () if restarted and volume.is_scratch else _touched(root, known.folders):
            for path, problem in _other_entries(root, folder):
                is_sought = known.misses is None or os.path.basename(path) in known.misses.split(
                    b"/"
                )
                yield from [(path, problem)] if is_sought or problem != _APPEARED else []


def _other_entries(root: int, folder: Folder) -> Iterator[tuple[bytes, str]]:
    try:
        now = {os.fsencode(n): s.st_mode for n, s in trees.entries(root, os.fsdecode(folder.path))}
    except OSError as error:
        yield folder.path, f"cannot be read ({error.strerror})"
        return
    for name in sorted((folder.entries.keys() | now.keys()).difference(folder.optional)):
        path = os.path.join(folder.path, name)
        if name not in now:
            yield path, "is missing"
        elif name not in folder.entries:
            yield from [(path, _APPEARED)] if matters(os.fsdecode(name), now[name]) else []
        elif stat.S_IFMT(now[name]) != folder.entries[name]:
            yield path, "has changed"


def _touched(root: int, items: Iterable[_Stamped]) -> Iterator[_Stamped]:
    """A model can have thousands of files, and nearly always this loop is all that they cost."""
    lstat, is_built = os.lstat, dict[int, bool]()
    for item in items:
        try:
            status = os.fstat(root) if item.path == b"." else lstat(item.path, dir_fd=root)
            if status.st_dev not in is_built:
                is_built[status.st_dev] = _is_built(root, os.fsdecode(item.path))
            is_telling = not (is_built[status.st_dev] or origins.has_fixed_time(status))
            if is_telling and stamp(status) == item.stamp:
                continue
        except OSError:
            pass
        yield item


def _is_built(root: int, path: str) -> bool:
    with _place(root, path) as place:
        return origins.is_built(place)


def _place(root: int, path: str) -> AbstractContextManager[int]:
    # A volume that is one file has nothing beneath it.
    flags = os.O_PATH | os.O_NOFOLLOW
    return closing(os.dup(root) if path == "." else open_beneath(root, path, flags))


def _change(root: int, item: Input, reader: InputsReader) -> str | None:
    try:
        whole = item.path == b"."
        status = os.fstat(root) if whole else os.lstat(item.path, dir_fd=root)
        if item.use is Use.WRITTEN:
            return None
        if item.rights not in ((), rights(status)):
            return "has changed"
        resized = item.use is Use.READ and status.st_size != item.stamp[0]
        # A copy, or a file that fsGroup has touched, has another stamp and may still be equal.
        if (
            not resized
            and checksum(root, os.fsdecode(item.path), item.use, reader) == item.checksum
        ):
            return None
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return "has other entries" if item.use is Use.LISTED else "has changed"
