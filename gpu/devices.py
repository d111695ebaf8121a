"""Which GPUs a container has, and how a donor's map onto a replica's."""

import re
from collections.abc import Iterable, Mapping, Sequence

from gpu.messages import Inventory
from warmpod.errors import Refusal, quoted
from warmpod.host import Gpu
from warmpod.reasons import Reason

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_NODE = re.compile(r"/dev/nvidia([0-9]+)")
_MOUNT = re.compile(r"(?:/var)?/run/nvidia-container-devices/(.+)")
_NOTHING = {"", "none", "void"}


def gpu_paths(paths: Iterable[str]) -> frozenset[str]:
    """Of a container's device paths and mount destinations, those that name one GPU."""
    return frozenset(path for path in paths if _NODE.fullmatch(path) or _MOUNT.fullmatch(path))


def is_requested(paths: Iterable[str], environment: Mapping[str, str]) -> bool:
    return bool(gpu_paths(paths)) or environment.get(VISIBLE_DEVICES, "") not in _NOTHING


def assigned(
    paths: Iterable[str], environment: Mapping[str, str], inventory: Inventory
) -> tuple[Gpu, ...]:
    """Device nodes decide where there are any: CUDA images set the variable to `all`."""
    gpus = [device.gpu for device in inventory.devices]
    named = gpu_paths(paths)
    if nodes := sorted(filter(_NODE.fullmatch, named), key=lambda path: (len(path), path)):
        return _looked_up(nodes, {gpu.device: gpu for gpu in gpus})
    names = sorted(match[1] for path in named if (match := _MOUNT.fullmatch(path)))
    names = names or [name.strip() for name in environment.get(VISIBLE_DEVICES, "").split(",")]
    if names == ["all"]:
        return tuple(gpus)
    known = {gpu.uuid: gpu for gpu in gpus} | {str(index): gpu for index, gpu in enumerate(gpus)}
    return _looked_up([name for name in names if name not in _NOTHING], known)


def _looked_up(names: Sequence[str], known: Mapping[str, Gpu]) -> tuple[Gpu, ...]:
    for name in names:
        if name not in known:
            raise Refusal(Reason.GPU_FAILED, f"NVML knows no whole GPU called {quoted(name)}")
    return tuple(known[name] for name in names)


def remap(old: Sequence[Gpu], new: Sequence[Gpu]) -> tuple[tuple[str, str], ...]:
    """Empty if nothing moves, so that drivers before 580 work. Else a pair for every GPU."""
    pairs = tuple((before.uuid, after.uuid) for before, after in zip(old, new, strict=True))
    return pairs if any(before != after for before, after in pairs) else ()


def memory_of(pids: Sequence[int], gpus: Sequence[Gpu], inventory: Inventory) -> int:
    """GPU memory that a checkpoint will copy. Where NVML misses a process, assume the most."""
    devices = [device for device in inventory.devices if device.gpu in gpus]
    if all(any(pid in device.processes for device in devices) for pid in pids):
        return sum(device.processes.get(pid, 0) for device in devices for pid in pids)
    return sum(device.used for device in devices)
