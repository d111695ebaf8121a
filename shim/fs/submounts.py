"""The node's mounts below a container's volumes.

A cold start binds a volume with all that is mounted below it. The runtime tells CRIU only of the
volume, so CRIU would fail on a disk below it, and would save a copy of a tmpfs.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import binds, mounts, processes
from warmpod.linux.oci import Spec
from warmpod.linux.syscalls import closing, open_beneath, open_in_root, through
from warmpod.snapshot import checksums, inputs, volumes
from warmpod.snapshot.inputs import Inputs
from warmpod.snapshot.volumes import Volume

# The paths go into CRIU's config file, and a pod can choose them.
_UNQUOTABLE = re.compile(r'["#\\\]\x00-\x1f]')
# Every value ends in a key, whose last characters are no spaces.
_KEY_TAIL = 16


class Submount(NamedTuple):
    volume: Volume
    relative: str
    # In the container, and whether the container has a mount there.
    path: str
    is_present: bool


def places(init: int, paths: Sequence[str]) -> dict[str, str]:
    """Where each of the container's mounts really is, once the image's links are followed."""
    found = {}
    with closing(processes.root(init)) as root:
        for path in paths:
            with closing(open_in_root(root, path, os.O_PATH)) as fd:
                found[path] = os.readlink(through(fd))
    return found


def survey(init: int, all_volumes: Sequence[Volume]) -> Iterator[Submount]:
    on_node = volumes.mounts_below(all_volumes)
    if not any(on_node.values()):
        return
    place = places(init, [volume.destination for volume in all_volumes])
    present = {mount.path for mount in mounts.newest_first(f"/proc/{init}/mountinfo")}
    for volume in all_volumes:
        top = place[volume.destination]
        deeper = tuple(f"{other}/" for other in place.values() if other.startswith(f"{top}/"))
        for relative in on_node[volume.destination]:
            if not f"{(path := os.path.join(top, relative))}/".startswith(deeper):
                yield Submount(volume, relative, path, path in present)


def for_dump(init: int, all_volumes: Sequence[Volume]) -> Iterator[str]:
    """CRIU's options, with which it notes each mount under a key and saves nothing of it."""
    for volume, relative, path, is_present in survey(init, all_volumes):
        if is_present and _UNQUOTABLE.search(path):
            detail = f"CRIU cannot be given the name of the mount at {quoted(path)}"
            raise SnapshotError(Reason.UNSUPPORTED, detail)
        if is_present:
            yield _external(path, _key(volume, relative))


def for_restore(folder: StateDir, all_volumes: Sequence[Volume], saved: Inputs) -> Iterator[str]:
    """CRIU's options, which say what each key now stands for. It needs `binds.isolated`.

    A pod could put a link in a mount's path before CRIU follows it, so CRIU gets a bind of ours.
    """
    for volume in all_volumes:
        known = saved.get(volume.destination)
        for relative in map(os.fsdecode, known.mounts if known else ()):
            key = _key(volume, relative)
            with inputs.opened(volume) as root, closing(_opened(root, relative)) as source:
                make = os.mkdir if stat.S_ISDIR(os.fstat(source).st_mode) else os.mknod
                with suppress(FileExistsError):
                    make(folder.at(key))
                with closing(os.open(folder.at(key), os.O_PATH)) as target:
                    binds.bind(source, target, ["rslave"])
            yield _external(key, folder.at(key))


def add_new(init: int, all_volumes: Sequence[Volume], spec: Spec) -> None:
    """Give a restored container the mounts that the source pod did not have."""
    given = {mount["destination"]: mount.get("options", []) for mount in spec["mounts"]}
    for volume, relative, path, is_present in survey(init, all_volumes):
        if is_present or "rbind" not in (options := given[volume.destination]):
            continue
        # A later mount above it may hide it, on the node as in a cold container.
        with (
            suppress(FileNotFoundError),
            inputs.opened(volume) as root,
            closing(_opened(root, relative)) as source,
            closing(processes.root(init)) as container,
            closing(_opened(container, path.lstrip("/"))) as target,
        ):
            binds.bind(source, target, options, processes.namespace(init, "mnt"))


def _external(name: str, meaning: str) -> str:
    """CRIU allows a space in a value only as far in as the value itself is indented."""
    value = f"mnt[{name}]:{meaning}"
    return "external".ljust(len(os.fsencode(value)) - _KEY_TAIL) + f'"{value}"'


def _opened(root: int, path: str) -> int:
    return open_beneath(root, path, os.O_PATH)


def _key(volume: Volume, relative: str) -> str:
    return f"below-{checksums.of_bytes(os.fsencode(volume.inside(relative)))}"
