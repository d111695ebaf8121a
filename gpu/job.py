"""A CUDA job: processes that may share GPU memory, and a file in which the driver keeps track."""

import os
import shutil
import subprocess

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.gpu import libraries, support
from warmpod.gpu.messages import JOB_VARIABLE

# The driver API has no call that makes the file.
PROGRAM = "cuda-checkpoint"
_TIMEOUT = 30


def is_possible(driver: str, driver_root: str) -> bool:
    is_new_enough = support.release(driver) >= support.JOBS
    return is_new_enough and _program(libraries.find(driver_root)) is not None


def _program(found: libraries.Libraries) -> str | None:
    """Find cuda-checkpoint on the PATH, or else among the driver's own programs."""
    own = shutil.which(PROGRAM, path=f"{found.root}/usr/bin:{found.root}/bin")
    return shutil.which(PROGRAM) or (own if own and libraries.only_root_can_change(own) else None)


def initialise(fd: int, driver_root: str) -> None:
    """Write a new job file to `fd`. cuda-checkpoint's own lasts only as long as its child."""
    found = libraries.find(driver_root)
    command = [_program(found) or PROGRAM, "--launch-job", "sh", "-c", f'cat "${JOB_VARIABLE}"']
    try:
        subprocess.run(
            command,
            # It is linked to libcuda, which may be where the loader does not look.
            env={**os.environ, "LD_PRELOAD": found.cuda},
            stdin=subprocess.DEVNULL,
            stdout=fd,
            stderr=subprocess.PIPE,
            timeout=_TIMEOUT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        said = getattr(error, "stderr", None) or str(error).encode()
        detail = (
            f"{PROGRAM} --launch-job failed: {printable(said.decode(errors='replace').strip())}"
        )
        raise SnapshotError(Reason.GPU_FAILED, detail) from None
