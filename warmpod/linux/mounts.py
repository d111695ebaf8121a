"""Read a mount table."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

OWN = "/proc/self/mountinfo"


class Mount(NamedTuple):
    path: str
    filesystem: str
    # The options of this mount, such as nosuid.
    flags: list[str]
    # The options of its filesystem, such as upperdir=.
    options: list[str]
    id: int = 0
    # The filesystem's, as MAJOR:MINOR.
    device: str = ""


def newest_first(table: str = OWN) -> Iterator[Mount]:
    """Rows are parsed as they are asked for, because a node can have thousands of mounts."""
    return map(_parsed, reversed(_rows(table)))


def below(folders: Iterable[str], table: str = OWN) -> dict[str, dict[str, str]]:
    """For each folder: the relative path and the flags of each mount below it, parents first."""
    prefixes = {folder: folder.rstrip("/") + "/" for folder in folders}
    # Only rows that may match are parsed. The kernel escapes what comes after this part.
    starts = tuple(re.split(rb"[\s\\]", os.fsencode(prefix))[0] for prefix in prefixes.values())
    rows = [row for row in _rows(table) if row.split(b" ", 5)[4].startswith(starts)]
    near = sorted(map(_parsed, rows), key=lambda mount: mount.path)
    return {
        folder: {
            mount.path.removeprefix(prefix): ",".join(mount.flags)
            for mount in near
            if mount.path.startswith(prefix) and mount.path != prefix
        }
        for folder, prefix in prefixes.items()
    }


def _rows(table: str) -> list[bytes]:
    with open(table, "rb") as file:
        return file.read().split(b"\n")[:-1]


def _parsed(row: bytes) -> Mount:
    # The source may be empty, and the kernel leaves most kinds of white space unescaped.
    mount, filesystem = (part.split(" ") for part in os.fsdecode(row).split(" - ", 1))
    options = [_unescaped(option) for option in filesystem[2].split(",")]
    path, flags = _unescaped(mount[4]), mount[5].split(",")
    return Mount(path, filesystem[0], flags, options, int(mount[0]), mount[2])


def _unescaped(field: str) -> str:
    if "\\" not in field:
        return field
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
