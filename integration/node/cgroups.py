"""The node's cgroups: children of the caller's own, with a cap on memory."""

import os
import time
from pathlib import Path

from integration.node import paths

ROOT = Path("/sys/fs/cgroup")
NAME = f"warmpod-{paths.NAME}{paths.SUFFIX}"
MEMORY_CAP = 10 << 30
V2_CONTROLLERS = ["cpu", "cpuset", "memory", "pids"]


def is_v2():
    return (ROOT / "cgroup.controllers").exists()


def own():
    """Map the controllers of each mounted hierarchy ("" for v2) to the caller's folder in it."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    folders = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for _, point, kind, options, *_ in mounts:
            v1_match = kind == "cgroup" and set(controllers.split(",")) <= set(options.split(","))
            if v1_match or (kind == "cgroup2" and not controllers):
                folders.setdefault(controllers, Path(point + path))
    return folders


def needs_delegation():
    """On v2 a cgroup that holds processes cannot give controllers to its children."""
    if not is_v2():
        return False
    folder = own()[""]
    if set(V2_CONTROLLERS) <= set((folder / "cgroup.subtree_control").read_text().split()):
        return False
    return (folder / "cgroup.procs").read_text().split() != [str(os.getpid())]


def create(name=NAME):
    """Return the node's folder in each hierarchy."""
    folders = {controllers: parent / name for controllers, parent in own().items()}
    for controllers, folder in folders.items():
        folder.mkdir(exist_ok=True)
        if "cpuset" in controllers.split(","):
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (folder / setting).write_text((folder.parent / setting).read_text())
        if "memory" in controllers.split(","):
            (folder / "memory.limit_in_bytes").write_text(str(MEMORY_CAP))
    if is_v2():
        parent = folders[""].parent
        if not set(V2_CONTROLLERS) <= set((parent / "cgroup.subtree_control").read_text().split()):
            join([_made(parent / "launcher")])
            enable_controllers(parent)
        (folders[""] / "memory.max").write_text(str(MEMORY_CAP))
    return folders


def enable_controllers(folder):
    available = (folder / "cgroup.controllers").read_text().split()
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))


def _made(folder):
    folder.mkdir(exist_ok=True)
    return folder


def join(folders):
    for folder in folders:
        (Path(folder) / "cgroup.procs").write_text(str(os.getpid()))


def thaw(folders):
    """On v1 a frozen process does not die, and would keep its PID namespace alive."""
    for folder in folders:
        for state in Path(folder).rglob("freezer.state"):
            state.write_text("THAWED")


def remove(folders, timeout=30):
    deadline = time.monotonic() + timeout
    for folder in folders:
        for child, _, _ in os.walk(folder, topdown=False):
            while os.path.isdir(child):
                try:
                    os.rmdir(child)
                except OSError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)
