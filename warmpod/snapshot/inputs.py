"""The files on volumes that a snapshot depends on, and whether they are still the same."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from operator import attrgetter

import msgspec

from warmpod.api.errors import quoted
from warmpod.linux import atomicfile
from warmpod.linux.syscalls import closing, open_beneath, through
from warmpod.snapshot import checksums
from warmpod.snapshot.volumes import Volume

Stamp = tuple[int, int, int, int]
# In place of a checksum: the source pod only appends to this file, so any content will do.
LOG = "log"


class Use(Enum):
    READ = "read"
    # Written and never read, as a log is. It only has to exist.
    WRITTEN = "written"
    LISTED = "listed"
    LINK = "link"


class Input(msgspec.Struct, frozen=True, array_like=True, gc=False):
    # Relative to the volume. Bytes, because a file name need not be text.
    path: bytes
    use: Use
    stamp: Stamp = (0, 0, 0, 0)
    checksum: str = ""


class VolumeInputs(msgspec.Struct, frozen=True):
    inputs: tuple[Input, ...] = ()
    # On a scratch volume: every path that the source pod had.
    known: tuple[bytes, ...] = ()
    # On a scratch volume: the checksum of each file that the source pod wrote, or LOG.
    results: dict[bytes, str] = {}


Inputs = dict[str, VolumeInputs]


def save(path: str, inputs: Inputs) -> None:
    atomicfile.write_bytes(path, msgspec.msgpack.encode(inputs))


def load(path: str) -> Inputs:
    return msgspec.msgpack.decode(atomicfile.read_bytes(path), type=Inputs)


# An equal stamp means an untouched file: no program can set a change time.
stamp: Callable[[os.stat_result], Stamp] = attrgetter(
    "st_size", "st_ino", "st_mtime_ns", "st_ctime_ns"
)


def opened(volume: Volume) -> AbstractContextManager[int]:
    return closing(os.open(volume.source, os.O_PATH))


def checksum_of_names(names: Iterable[str]) -> str:
    return checksums.of_bytes(b"/".join(sorted(map(os.fsencode, names))))


def checksum(root: int, path: str, use: Use) -> str:
    """Raises OSError unless the path is a file, folder or link, as its use implies."""
    # A volume that is one file has nothing beneath it.
    place = os.dup(root) if path == "." else open_beneath(root, path, os.O_PATH | os.O_NOFOLLOW)
    with closing(place):
        if use is Use.LINK:
            return checksums.of_bytes(os.readlink(b"", dir_fd=place))
        if use is Use.LISTED:
            return checksum_of_names(os.listdir(through(place)))
        # Checked before the open: opening a device or a pipe may act, or never return.
        if not stat.S_ISREG(os.fstat(place).st_mode):
            raise FileNotFoundError(path)
        with closing(os.open(through(place), os.O_RDONLY)) as fd:
            return checksums.of_file(fd)


def first_change(inputs: Inputs, volumes: Sequence[Volume], restarted: bool = False) -> str | None:
    """Describe an input that is no longer what the source pod saw."""
    for volume in volumes:
        if volume.destination not in inputs:
            continue
        with opened(volume) as root:
            for item in _touched(root, inputs[volume.destination].inputs):
                # These list a new pod's volume. The wrapper checks what an earlier run has added.
                if restarted and volume.is_scratch and item.use is Use.LISTED:
                    continue
                if problem := _change(root, item):
                    return f"{quoted(volume.inside(os.fsdecode(item.path)))} {problem}"
    return None


def _touched(root: int, items: Iterable[Input]) -> Iterator[Input]:
    """A model can have thousands of files, and nearly always this loop is all that they cost."""
    lstat = os.lstat
    for item in items:
        try:
            if stamp(lstat(item.path, dir_fd=root)) == item.stamp:
                continue
        except OSError:
            pass
        yield item


def _change(root: int, item: Input) -> str | None:
    try:
        whole = item.path == b"."
        status = os.fstat(root) if whole else os.lstat(item.path, dir_fd=root)
        if item.use is Use.WRITTEN or stamp(status) == item.stamp:
            return None
        resized = item.use is Use.READ and status.st_size != item.stamp[0]
        # A copy, or a file that fsGroup has touched, has another stamp and may still be equal.
        if not resized and checksum(root, os.fsdecode(item.path), item.use) == item.checksum:
            return None
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return "has other entries" if item.use is Use.LISTED else "has changed"
