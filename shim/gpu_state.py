"""A container's GPU state: parked for a dump, and returned after a restore."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpu import devices, passes
from gpu.client import Driver
from shim import processes
from warmpod.errors import Refusal
from warmpod.host import Gpu
from warmpod.plan import Plan
from warmpod.reasons import Reason
from warmpod.snapshot import GpuState
from warmpod.syscalls import closing, make_node, open_beneath
from warmpod.units import format_size


def driver(plan: Plan) -> Driver:
    """It starts no helper until it is asked something."""
    return Driver(plan.settings.gpu_timeout, plan.settings.gpu_socket)


def survey(calls: Driver, init: int, gpus: tuple[Gpu, ...]) -> tuple[GpuState, tuple[int, ...]]:
    """What a dump would hold, and the node's pids of the CUDA processes."""
    if not gpus:
        return GpuState(), ()
    pids = processes.by_inner_pid(init)
    found = passes.find(calls, list(pids.values()))
    inner = tuple(number for number, pid in pids.items() if pid in found)
    return GpuState(gpus, inner, devices.memory_of(found, gpus, calls.inventory())), found


def unwind(plan: Plan, init: int) -> None:
    if plan.container.gpus:
        with driver(plan) as calls:
            passes.unwind(calls, passes.find(calls, processes.tree(init)))


class Return:
    """Made before the restore, because a failed GPU restore is final for the process."""

    def __init__(self, calls: Driver, saved: GpuState, gpus: tuple[Gpu, ...]) -> None:
        self._calls, self._saved, self._gpus = calls, saved, gpus
        free = sum(device.free for device in calls.inventory().devices if device.gpu in gpus)
        if free < saved.memory:
            raise Refusal(
                Reason.GPU_FULL,
                f"the snapshot needs {format_size(saved.memory)} of GPU memory,"
                f" and {format_size(free)} is free",
            )

    def resume(self, init: int, pids: dict[int, int]) -> None:
        cuda = tuple(pids[inner] for inner in self._saved.pids)
        with _device_nodes(init, self._saved.gpus, self._gpus):
            passes.resume(self._calls, cuda, devices.remap(self._saved.gpus, self._gpus))


@contextmanager
def _device_nodes(init: int, old: tuple[Gpu, ...], new: tuple[Gpu, ...]) -> Iterator[None]:
    """A restored /dev is the donor's. The driver needs both nodes while it moves a process."""
    before, after = {gpu.device for gpu in old}, {gpu.device for gpu in new}
    with (
        closing(processes.root(init)) as root,
        closing(open_beneath(root, "dev", os.O_PATH | os.O_DIRECTORY)) as dev,
    ):
        for path in after - before:
            node = os.stat(path)
            with suppress(FileExistsError):
                make_node(dev, os.path.basename(path), node.st_mode, node.st_rdev)
        yield
        for path in before - after:
            with suppress(FileNotFoundError):
                os.unlink(os.path.basename(path), dir_fd=dev)
