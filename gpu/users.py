"""Which of a container's processes use its GPUs, and whether the driver can checkpoint each one.

All of it is found out before the pause, because a failed checkpoint costs the container a restart.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import SnapshotError, printable, quoted
from warmpod.api.events import Reason
from warmpod.api.units import format_size
from warmpod.gpu import libraries, passes
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import Inventory
from warmpod.gpu.support import unsupported
from warmpod.linux import procfs
from warmpod.linux.procfs import Mapping

LIBCUDA = re.compile(r".*/libcuda\.so[^/]*")
_DEVICE = re.compile(r"/dev/(nvidia|gdrdrv|infiniband/|dri/).*")
# A checkpoint closes the device files of CUDA and NVML. It does not close these.
_NOT_CLOSED = {
    "/dev/gdrdrv": "turn GDRCopy off, for example with NCCL_GDRCOPY_ENABLE=0",
    "/dev/nvidia-fs": "turn GPUDirect Storage off",
    "/dev/nvidia-caps-imex-channels/": "take the IMEX channel out of the pod",
    "/dev/nvidia-uvm-tools": "run it without the profiler",
    "/dev/nvidia-modeset": "the driver saves no graphics, so close that context first",
    "/dev/dri/": "the driver saves no graphics, so close that context first",
    "/dev/infiniband/": "take the RDMA devices out of the pod",
}
_UVM = "/dev/nvidia-uvm"
# Each context maps 2 MiB of that device for itself. Managed memory is any more that is mapped.
_CONTEXTS_OWN = 4 << 20


class User(NamedTuple):
    pid: int
    device_files: frozenset[str]
    mappings: list[Mapping]
    # The number of GPUs on which it has a context. NVML lists only such processes.
    contexts: int


def survey(driver: Driver, pids: Sequence[int], inventory: Inventory) -> list[User]:
    """The processes that a checkpoint must take. Raises SnapshotError if it could not take one.

    A process whose cuInit failed has a restore thread but no device file, and is left out.
    """
    users = [user for pid in pids if (user := _user(pid, inventory))]
    if not any(user.contexts for user in users):
        # NVML numbers processes as the first PID namespace does, which may not be this node's.
        users = [u._replace(contexts=sum(m.path == _UVM for m in u.mappings)) for u in users]
    for user in users:
        _require_host_libcuda(user, inventory)
        _require_closable(user)
    threaded = passes.find(driver, [user.pid for user in users])
    users = [user for user in users if procfs.is_alive(user.pid)]
    for user in users:
        _require_reachable(user, user.pid in threaded)
    try:
        passes.try_lock(driver, tuple(user.pid for user in users if not user.contexts))
    except SnapshotError as failure:
        if failure.reason is not Reason.GPU_FAILED:
            raise
        raise unsupported(
            f"{failure.detail}, which holds a GPU's device file and has no CUDA context;"
            " keep that process from calling CUDA, or mend what makes its cuInit fail"
        ) from None
    return users


def speaking_our_protocol(pids: Sequence[int], inventory: Inventory) -> list[int]:
    """The processes that have the node's libcuda and no other. Only they may be called."""
    loaded = {pid: list(_libcudas(pid, procfs.mappings(pid), inventory)) for pid in pids}
    return [pid for pid in pids if {version for _, version in loaded[pid]} == {inventory.driver}]


def _user(pid: int, inventory: Inventory) -> User | None:
    mappings = procfs.mappings(pid)
    paths = procfs.open_paths(pid) | {mapping.path for mapping in mappings}
    files = frozenset(filter(_DEVICE.fullmatch, paths))
    contexts = sum(pid in device.processes for device in inventory.devices)
    return User(pid, files, mappings, contexts) if files or contexts else None


def _libcudas(pid: int, mappings: list[Mapping], inventory: Inventory) -> Iterator[tuple[str, str]]:
    """The path and version of each libcuda. Root only reads a pod's file, and never loads it."""
    files = {m.path: m.file_in(pid) for m in mappings if LIBCUDA.fullmatch(m.path)}
    for path, file in files.items():
        with suppress(*procfs.GONE):
            if os.path.samefile(file, inventory.libcuda):
                yield path, inventory.driver
            else:
                yield path, libraries.version_in(file) if os.path.isfile(file) else ""


def _require_host_libcuda(user: User, inventory: Inventory) -> None:
    """Caller and process talk in a private protocol. Across versions it gives garbage or hangs."""
    for path, version in _libcudas(user.pid, user.mappings, inventory):
        if version != inventory.driver:
            raise unsupported(
                f"{procfs.named(user.pid)} has loaded libcuda {version or 'of an unknown version'}"
                f" from {quoted(path)}, and the node's driver is {printable(inventory.driver)};"
                " for the container to use the node's libcuda, remove that one from the image, or"
                " give the node a driver at least as new"
            )


def _require_closable(user: User) -> None:
    for path in sorted(user.device_files):
        for start, fix in _NOT_CLOSED.items():
            if path.startswith(start):
                holder = procfs.named(user.pid)
                raise unsupported(f"{holder} holds {quoted(path)}, which cannot be saved; {fix}")
    sizes = (mapping.end - mapping.start for mapping in user.mappings if mapping.path == _UVM)
    if managed := sum(size for size in sizes if size > _CONTEXTS_OWN):
        raise unsupported(
            f"{procfs.named(user.pid)} holds {format_size(managed)} of managed memory;"
            " turn off the program's unified memory option"
        )


def _require_reachable(user: User, has_thread: bool) -> None:
    # Its own thread does the driver's work, so a call would wait until it runs again.
    if procfs.status(user.pid).get("State", "").startswith(("T", "t")):
        raise unsupported(f"{procfs.named(user.pid)} is stopped; let it run, or end it")
    has_libcuda = any(LIBCUDA.fullmatch(mapping.path) for mapping in user.mappings)
    if has_thread and has_libcuda:
        return
    if has_thread:
        cause = "has loaded libcuda under another name; let it load the node's libcuda.so.1"
    elif has_libcuda:
        cause = (
            "was forked after CUDA started, or uses NVML alone; start it with Python's spawn method"
            " (for a DataLoader, multiprocessing_context='spawn'), or have it call nvmlShutdown"
        )
    else:
        cause = "is not a CUDA process; have it close that file, with nvmlShutdown if it uses NVML"
    held = quoted(min(user.device_files, default="a GPU"))
    raise unsupported(f"{procfs.named(user.pid)} holds {held} and {cause}")
