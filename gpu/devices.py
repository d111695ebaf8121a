"""Which GPUs a container has, and how the source pod's map onto a restored pod's."""

import re
from collections.abc import Iterable, Sequence

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.gpu.messages import Device, Inventory
from warmpod.snapshot.host import Gpu

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_NODE = re.compile(r"/dev/nvidia[0-9]+")
_DRIVER_NODE = re.compile(r"/dev/(nvidia-.+|gdrdrv)")
_GRAPHICS_NODE = re.compile(r"/dev/dri/(card|renderD)[0-9]+")
# A mount of /dev/null whose name asks NVIDIA's runtime for a GPU.
REQUEST_MOUNT = re.compile(r"(/var)?/run/nvidia-container-devices/.+")


def nodes(paths: Iterable[str]) -> set[str]:
    """However a GPU was asked for, the container has it only if it has the device node."""
    return set(filter(_NODE.fullmatch, paths))


def gpu_paths(paths: Sequence[str]) -> frozenset[str]:
    """Of a container's device paths and mount destinations, those that name one GPU."""
    patterns = (_NODE, _GRAPHICS_NODE, REQUEST_MOUNT) if nodes(paths) else ()
    return frozenset(path for pattern in patterns for path in filter(pattern.fullmatch, paths))


def driver_nodes(paths: Sequence[str]) -> frozenset[str]:
    """The driver's other device nodes, such as /dev/nvidia-uvm. Their numbers differ by node."""
    return frozenset(filter(_DRIVER_NODE.fullmatch, paths if nodes(paths) else ()))


def assigned(paths: Iterable[str], inventory: Inventory) -> tuple[Device, ...]:
    """The GPUs that have a device node among `paths`, in NVML's order."""
    wanted = nodes(paths)
    found = tuple(device for device in inventory.devices if device.gpu.device in wanted)
    if unknown := wanted - {device.gpu.device for device in found}:
        raise SnapshotError(Reason.GPU_FAILED, f"NVML knows no GPU at {min(unknown)}")
    return found


def counterparts(old: Sequence[Gpu], new: Sequence[Gpu]) -> list[Gpu]:
    """Where each old GPU's state goes. As in NVIDIA Snapshot, a GPU in both sets stays in place."""
    kept = {gpu.uuid: gpu for gpu in new}
    others = (gpu for gpu in new if gpu.uuid not in {before.uuid for before in old})
    return [kept.get(gpu.uuid) or next(others) for gpu in old]


def remap(old: Sequence[Gpu], new: Sequence[Gpu]) -> tuple[tuple[str, str], ...]:
    """Old and new UUID of every GPU, used or not, as the driver demands. Empty if none moves."""
    moves = zip(old, counterparts(old, new), strict=True)
    pairs = tuple((before.uuid, after.uuid) for before, after in moves)
    return pairs if any(before != after for before, after in pairs) else ()


def memory_of(pids: Sequence[int], gpus: Sequence[Gpu], inventory: Inventory) -> tuple[int, ...]:
    """What a checkpoint will copy from each GPU. A process that NVML does not list holds nothing.

    If it lists none of them, it knows them by other pids, and each GPU's whole use is assumed.
    """
    devices = [inventory.device(gpu) for gpu in gpus]
    if pids and not any(pid in device.processes for device in devices for pid in pids):
        return tuple(device.used for device in devices)
    return tuple(sum(device.processes.get(pid, 0) for pid in pids) for device in devices)
