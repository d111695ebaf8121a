"""Which drivers and devices can be checkpointed. It is decided before a container starts."""

import os
from collections.abc import Iterable, Mapping, Sequence

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.gpu.messages import Device

# 570 has the calls, but fails in a container that has only some of the node's GPUs.
CHECKPOINTS = {"x86_64": 580, "aarch64": 595}
# The first driver that saves CUDA IPC.
JOBS = 610
# The first that lets another process copy the GPU memory.
CUSTOM_STORAGE = 615


def release(driver: str) -> int:
    major = driver.partition(".")[0]
    return int(major) if major.isdigit() else 0


def require_driver(driver: str) -> None:
    if release(driver) < (needed := CHECKPOINTS.get(os.uname().machine, CHECKPOINTS["x86_64"])):
        raise unsupported(f"driver {driver} is too old to checkpoint; install {needed} or later")


def require_devices(
    driver: str, devices: Sequence[Device], paths: Iterable[str], variables: Mapping[str, str]
) -> None:
    require_driver(driver)
    if any(device.is_mig for device in devices):
        raise unsupported("the GPU is split by MIG; give the pod a whole GPU")
    if "CUDA_MPS_PIPE_DIRECTORY" in variables or any(device.is_mps for device in devices):
        raise unsupported("the GPU is shared by MPS; use time slicing or a whole GPU")
    if any(path.startswith("/dev/infiniband/") for path in paths):
        raise unsupported("RDMA cannot be saved; take the RDMA devices out of the pod")


def unsupported(detail: str) -> SnapshotError:
    return SnapshotError(Reason.GPU_UNSUPPORTED, detail)
