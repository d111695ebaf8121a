"""Which GPUs a container has, and how a donor's map onto a replica's."""

import re
from collections.abc import Iterable, Sequence

from gpu.messages import Device, Inventory
from warmpod.errors import Refusal
from warmpod.host import Gpu
from warmpod.reasons import Reason

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_NODE = re.compile(r"/dev/nvidia[0-9]+")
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


def assigned(paths: Iterable[str], inventory: Inventory) -> tuple[Device, ...]:
    """In NVML's order. A process that starts in a replica numbers them that way too."""
    wanted = nodes(paths)
    found = tuple(device for device in inventory.devices if device.gpu.device in wanted)
    if unknown := wanted - {device.gpu.device for device in found}:
        raise Refusal(Reason.GPU_FAILED, f"NVML knows no GPU at {min(unknown)}")
    return found


def remap(old: Sequence[Gpu], new: Sequence[Gpu]) -> tuple[tuple[str, str], ...]:
    """Empty if nothing moves, so that drivers before 580 work. Else a pair for every GPU."""
    if set(old) == set(new):
        return ()
    return tuple((before.uuid, after.uuid) for before, after in zip(old, new, strict=True))


def memory_of(pids: Sequence[int], gpus: Sequence[Gpu], inventory: Inventory) -> tuple[int, ...]:
    """What a checkpoint will copy from each GPU. Where NVML misses a process, assume the most."""
    devices = [inventory.device(gpu) for gpu in gpus]
    if all(any(pid in device.processes for device in devices) for pid in pids):
        return tuple(sum(device.processes.get(pid, 0) for pid in pids) for device in devices)
    return tuple(device.used for device in devices)
