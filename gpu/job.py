"""A CUDA job: processes that may share GPU memory, and a file in which the driver keeps track."""

import shutil
import subprocess

from gpu import support
from gpu.messages import JOB_VARIABLE
from warmpod.errors import Refusal, printable
from warmpod.reasons import Reason

# The driver API has no call that makes the file.
PROGRAM = "cuda-checkpoint"
_TIMEOUT = 30


def is_possible(driver: str) -> bool:
    return support.release(driver) >= support.JOBS and shutil.which(PROGRAM) is not None


def initialise(fd: int) -> None:
    """The program makes a file that ends with its child, so the child copies it."""
    command = [PROGRAM, "--launch-job", "sh", "-c", f'cat "${JOB_VARIABLE}"']
    try:
        subprocess.run(
            command,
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
        raise Refusal(Reason.GPU_FAILED, detail) from None
