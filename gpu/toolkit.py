"""NVIDIA's container runtime, which adds GPUs to a spec on `create` and not on `restore`."""

import os
import subprocess

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason

_TIMEOUT = 20


def is_nvidias(runtime: str) -> bool:
    return os.path.basename(runtime).startswith("nvidia-container-runtime")


def edit(runtime: str, bundle: str) -> None:
    """Have NVIDIA's runtime edit the spec. It then calls runc, which --help keeps from acting."""
    command = [runtime, "create", "--bundle", bundle, "--help"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
    if done.returncode:
        said = printable(done.stderr.decode(errors="replace").strip())
        raise SnapshotError(Reason.GPU_FAILED, f"{os.path.basename(runtime)} failed: {said}")
