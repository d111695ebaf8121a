"""What the driver can save, decided before it is asked to. Some of its failures are final."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from gpu.messages import Device
from warmpod.errors import Refusal
from warmpod.reasons import Reason
from warmpod.units import format_size

# The first driver with each ability.
CHECKPOINTS = {"x86_64": 570, "aarch64": 595}
MOVES = 580
JOBS = 610

# Each context maps 2 MiB of this device for itself. Managed memory is any more that is mapped.
_MANAGED = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) .* /dev/nvidia-uvm$", re.MULTILINE)
_CONTEXTS_OWN = 4 << 20


def release(driver: str) -> int:
    major = driver.partition(".")[0]
    return int(major) if major.isdigit() else 0


def require_devices(
    driver: str, devices: Sequence[Device], paths: Iterable[str], variables: Mapping[str, str]
) -> None:
    if release(driver) < (needed := CHECKPOINTS.get(os.uname().machine, CHECKPOINTS["x86_64"])):
        raise _unsupported(f"driver {driver} cannot checkpoint; install {needed} or later")
    if any(device.is_mig for device in devices):
        raise _unsupported("the GPU is split by MIG; give the pod a whole GPU")
    if "CUDA_MPS_PIPE_DIRECTORY" in variables or any(device.is_mps for device in devices):
        raise _unsupported("the GPU is shared by MPS; use time slicing or a whole GPU")
    if any(path.startswith("/dev/infiniband/") for path in paths):
        raise _unsupported("RDMA cannot be saved; take the RDMA devices out of the pod")


def require_processes(
    maps: Sequence[str], gpu_count: int, has_job: bool, variables: Mapping[str, str]
) -> None:
    """`maps` holds /proc/PID/maps of each CUDA process."""
    sizes = [
        int(end, 16) - int(start, 16) for text in maps for start, end in _MANAGED.findall(text)
    ]
    if managed := sum(size for size in sizes if size > _CONTEXTS_OWN):
        raise _unsupported(
            f"the container holds {format_size(managed)} of managed memory;"
            " turn off the program's unified memory option"
        )
    ranks = sum("/libnccl.so" in text for text in maps)
    if gpu_count > 1 and ranks > 1 and not has_job and variables.get("NCCL_P2P_DISABLE") != "1":
        raise _unsupported(
            f"NCCL shares GPU memory between {ranks} processes; install driver {JOBS} or later and"
            " cuda-checkpoint on the node, or accept slower serving with NCCL_P2P_DISABLE=1,"
            " NCCL_SHM_DISABLE=1 and the engine's --disable-custom-all-reduce"
        )


def _unsupported(detail: str) -> Refusal:
    return Refusal(Reason.GPU_UNSUPPORTED, detail)
