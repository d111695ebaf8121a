"""A container's CUDA job file.

It lies on a tmpfs of the container's own. So CRIU saves it after the checkpoints have changed it,
and each restored pod gets a copy of its own.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from warmpod.lifecycle.plan import Container
from warmpod.linux import processes
from warmpod.linux.syscalls import closing, open_in_root, through

FOLDER = "/.warmpod-cuda"
PATH = f"{FOLDER}/job"
# Where NVIDIA Snapshot's launch script keeps one, in the control directory.
_WORKLOADS_OWN = "cuda-checkpoint-job"


def create(init: int, driver_root: str) -> None:
    """Before the container's first instruction."""
    # Imported here, because a restore does not need it.
    from warmpod.gpu import job

    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with closing(processes.root(init)) as root, closing(open_in_root(root, PATH, flags)) as fd:
        os.fchmod(fd, 0o666)
        job.initialise(fd, driver_root)


@contextmanager
def opened(container: Container, init: int) -> Iterator[int | None]:
    """None if the container's processes are in no job."""
    if (fd := _first(init, (*_workloads_places(container), PATH))) is None:
        yield None
        return
    with closing(fd):
        yield fd


def is_workloads_own(container: Container, init: int) -> bool:
    if (fd := _first(init, _workloads_places(container))) is not None:
        os.close(fd)
    return fd is not None


def _workloads_places(container: Container) -> list[str]:
    return [f"{container.control_dir}/{_WORKLOADS_OWN}"] if container.control_dir else []


def _first(init: int, paths: Sequence[str]) -> int | None:
    with closing(processes.root(init)) as root:
        return next(filter(None, (_open(root, path) for path in paths)), None)


def _open(root: int, path: str) -> int | None:
    """The driver will write to it as root, so it must not be another name for some other file."""
    flags = os.O_PATH | os.O_NOFOLLOW
    with suppress(OSError), closing(open_in_root(root, path, flags)) as place:
        status = os.fstat(place)
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
            return os.open(through(place), os.O_RDWR)
    return None
