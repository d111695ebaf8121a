"""A run's cgroups: children of the caller's own, which the containers take for the top."""

import os
from contextlib import suppress
from pathlib import Path

from integration.gpu_kit import sandbox
from integration.node import cgroups as node

PREFIX = "warmpod-kit-"


def create():
    """Returns the run's folder in each hierarchy. No controller is turned on for the caller's."""
    if not node.own():
        # From the first cgroup namespace, a mount would reset cgroup2's options for the machine.
        sandbox.unshare("cgroup")
        sandbox.mount("cgroup2", node.ROOT)
    folders = {names: parent / f"{PREFIX}{os.getpid()}" for names, parent in node.own().items()}
    try:
        for names, folder in folders.items():
            folder.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems") if "cpuset" in names.split(",") else ():
                (folder / setting).write_text((folder.parent / setting).read_text())
    except OSError:
        remove(folders)
        raise
    return {names: str(folder) for names, folder in folders.items()}


def enter(folders):
    """In a mount namespace of the caller's own. runc then touches nothing above the folders."""
    node.join(folders.values())
    sandbox.unshare("cgroup")
    if not node.is_v2():
        sandbox.cover(node.ROOT, {_mount_name(names): path for names, path in folders.items()})
        for names in (names for names in folders if "," in names):
            for alias in names.split(","):
                (node.ROOT / alias).symlink_to(names)
        return
    sandbox.bind(folders[""], node.ROOT)
    # A cgroup that holds a process cannot give controllers to its children.
    (leaf := node.ROOT / "stage").mkdir(exist_ok=True)
    node.join([leaf])
    node.enable_controllers(node.ROOT)


def _mount_name(controllers):
    return controllers.removeprefix("name=") or "unified"


def counts_memory(folders):
    return any(Path(folder, "memory.stat").exists() for folder in folders.values())


def thaw(folders):
    with suppress(OSError):
        node.thaw(folders.values())


def reset(folders):
    """Make them fit to be entered again."""
    for folder in map(Path, folders.values()):
        with suppress(OSError):
            node.remove([child for child in folder.iterdir() if child.is_dir()], timeout=0.2)
            if enabled := (folder / "cgroup.subtree_control").read_text().split():
                (folder / "cgroup.subtree_control").write_text(" ".join(f"-{n}" for n in enabled))


def remove(folders):
    """Returns those that are still there."""
    for folder in folders.values():
        with suppress(OSError):
            node.remove([folder], timeout=0.2)
    return [str(folder) for folder in folders.values() if os.path.exists(folder)]
