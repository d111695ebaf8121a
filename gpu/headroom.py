"""Whether there is RAM for a copy of GPU memory, which a capture and a restore both go through."""

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_size
from warmpod.linux import cgroups, page_cache

# What the driver and CRIU's parasite need in the container, beyond the copy itself.
_SLACK = 64 << 20
# Page tables, and the driver's own records.
_OVERHEAD = 1 / 128


def require_on_node(gpu_memory: int) -> None:
    if gpu_memory:
        _require(gpu_memory, page_cache.available_memory(), "the node has")


def require_in_cgroup(gpu_memory: int, pid: int) -> None:
    if gpu_memory and (room := cgroups.memory_room(pid)) is not None:
        _require(gpu_memory, room, "the container's or the pod's limit leaves")


def _require(gpu_memory: int, room: int, whose: str) -> None:
    if room < (needed := gpu_memory * (1 + _OVERHEAD) + _SLACK):
        raise SnapshotError(
            Reason.MEMORY_LIMIT,
            f"copying GPU memory takes {format_size(needed)} of RAM,"
            f" and {whose} {format_size(max(0, room))}",
        )
