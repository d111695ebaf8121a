"""Read and change the memory limits of a container's cgroup, and of those above it."""

import glob
import os
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress

from warmpod.linux import atomicfile, cgroups

# Those of cgroup v1 and v2, in the order in which they can be raised. Past memory.high, the kernel
# throttles a process until it has reclaimed enough.
_FILES = ("memory.memsw.limit_in_bytes", "memory.limit_in_bytes", "memory.max", "memory.high")
_PROPERTIES = {"memory.max": "MemoryMax", "memory.high": "MemoryHigh"}
# cgroup v1 shows no limit as a number above this.
_UNLIMITED = 1 << 62
_POD = re.compile(r"(.*-)?pod[0-9a-f_-]{32,36}(\.slice)?")


def value(path: str) -> int:
    text = atomicfile.read_text(path).strip()
    return _UNLIMITED if text == "max" else int(text)


def read(folders: Iterable[str]) -> dict[str, int]:
    """Each limit that is set, by the path of its file."""
    found = {}
    for path in (f"{folder}/{name}" for folder in folders for name in _FILES):
        # A node has the files of one cgroup version.
        with suppress(FileNotFoundError):
            found[path] = value(path)
    return {path: limit for path, limit in found.items() if limit < _UNLIMITED}


def write(path: str, limit: int) -> None:
    with open(path, "w") as file:
        file.write(str(limit))
    folder, name = os.path.split(path)
    if folder.endswith((".slice", ".scope")) and name in _PROPERTIES:
        # At each reload, systemd would write the value that it knows.
        command = ["systemctl", "set-property", "--runtime", os.path.basename(folder)]
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                [*command, f"{_PROPERTIES[name]}={limit}"], capture_output=True, timeout=5
            )


def rooms(folders: Iterable[str]) -> list[int]:
    """The bytes left under each of their limits."""
    return [limit - cgroups.held(os.path.dirname(path)) for path, limit in read(folders).items()]


def room(pid: int) -> int | None:
    """The bytes left under the tightest limit: the container's, the pod's or that of all pods."""
    return min(rooms(cgroups.memory_folders(pid)), default=None)


def split_at_pod(pid: int, uid: str) -> tuple[list[str], list[str]]:
    """The process's cgroups up to its pod's, and those above that. Both go upwards."""
    folders = cgroups.memory_folders(pid)
    # systemd's names have underscores in place of the dashes.
    own = [folder for folder in folders if uid and f"pod{uid}" in folder.replace("_", "-")]
    return own, folders[len(own) :]


def unspent_by_pods(above: list[str]) -> int:
    """What all pods may still take under their limits. `above` are the cgroups above one pod."""
    # A pod's cgroup lies in that of all pods, or in that of its QoS class within it.
    top = glob.escape(above[1] if re.search("burstable|besteffort", above[0]) else above[0])
    total = 0
    for folder in (*glob.glob(f"{top}/*"), *glob.glob(f"{top}/*/*")):
        if _POD.fullmatch(os.path.basename(folder)):
            # A pod may be removed at any time.
            with suppress(OSError):
                total += max([0, *rooms([folder])])
    return total
