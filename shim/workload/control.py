"""The control directory, through which a workload takes part in its own capture."""

import os
import stat
from contextlib import suppress

from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import processes
from warmpod.linux.syscalls import closing, make_node, open_in_root

READY = "ready-for-snapshot"
COMPLETE = "restore-complete"


def is_ready(init: int, control_dir: str) -> bool:
    with suppress(OSError), closing(processes.root(init)) as root:
        os.close(open_in_root(root, f"{control_dir}/{READY}", os.O_PATH | os.O_NOFOLLOW))
        return True
    return False


def release(folder: StateDir, init: int, control_dir: str) -> None:
    """mknod follows no link and opens nothing, whatever the workload has put in the way."""
    with (
        closing(processes.root(init)) as root,
        closing(open_in_root(root, control_dir, os.O_PATH | os.O_DIRECTORY)) as place,
        suppress(FileExistsError),
    ):
        make_node(place, COMPLETE, stat.S_IFREG | 0o444)
    folder.set(is_released=True)
