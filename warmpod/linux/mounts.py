"""Read this process's mount table."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple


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


def newest_first(table: str = "/proc/self/mountinfo") -> Iterator[Mount]:
    """Rows are parsed as they are asked for, because a node can have thousands of mounts."""
    with open(table, "rb") as file:
        rows = file.read().split(b"\n")[:-1]
    for row in reversed(rows):
        # The source may be empty, and the kernel leaves most kinds of white space unescaped.
        mount, filesystem = (part.split(" ") for part in os.fsdecode(row).split(" - ", 1))
        options = [_unescaped(option) for option in filesystem[2].split(",")]
        path, flags = _unescaped(mount[4]), mount[5].split(",")
        yield Mount(path, filesystem[0], flags, options, int(mount[0]), mount[2])


def _unescaped(field: str) -> str:
    if "\\" not in field:
        return field
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
