"""A running container's GPU state: surveyed, parked for a dump, and put back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from warmpod.gpu import devices, job_file, passes, sharing, support, users
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import DriverCall, DriverRequest, Storage
from warmpod.gpu.sharing import EngineReport
from warmpod.lifecycle.plan import Plan
from warmpod.linux import atomicfile, oci, processes, procfs
from warmpod.linux.oci import Spec
from warmpod.snapshot.host import GpuSharing
from warmpod.snapshot.manifest import GpuState

# A probe that calls CUDA takes no more of a GPU's time than this.
_IDLE_PERCENT = 2


def survey(
    plan: Plan, spec: Spec, init: int, engine: EngineReport | None
) -> tuple[GpuState, tuple[int, ...]]:
    """What a dump would hold, and the node's pids of the CUDA processes. Raises SnapshotError.

    `engine` is None for a checkpoint that an operator has asked for.
    """
    if not (gpus := plan.container.gpus):
        return GpuState(), ()
    pids = processes.by_inner_pid(init)
    with job_file.opened(plan.container, init) as job, Driver(plan.settings, job) as driver:
        inventory = driver.inventory()
        found = users.survey(driver, list(pids.values()), inventory)
    # A workload that keeps its own job file was written for the driver's checkpoints.
    has_own_job = job is not None and job_file.is_workloads_own(plan.container, init)
    declared = plan.container.gpu_sharing or (GpuSharing.IPC if has_own_job else None)
    variables, command = oci.environment(spec), spec["process"]["args"]
    setting = sharing.Setting(len(gpus), job is not None, declared, variables, command)
    if engine is None:
        sharing.require_for_checkpoint(found, setting)
    else:
        sharing.require_for_capture(found, setting, engine)
    memory = devices.memory_of([user.pid for user in found if user.contexts], gpus, inventory)
    cuda = tuple(user.pid for user in found)
    inner = tuple(number for number, pid in pids.items() if pid in cuda)
    paths = tuple(sorted(devices.gpu_paths(oci.paths(spec))))
    return GpuState(gpus, inner, sum(memory), memory, paths), cuda


def is_computing(plan: Plan, init: int) -> bool:
    if not plan.container.gpus:
        return False
    with Driver(plan.settings) as driver:
        shares = driver.ask(DriverRequest(DriverCall.UTILISATION)).results
    return any(shares[pid].value > _IDLE_PERCENT for pid in processes.tree(init) if pid in shares)


def may_use_files(plan: Plan) -> bool:
    is_new_enough = support.release(plan.driver) >= support.CUSTOM_STORAGE
    has_failed = os.path.exists(_failure_note(plan))
    return plan.settings.gpu.custom_storage and is_new_enough and not has_failed


def give_up_files(plan: Plan) -> None:
    """A checkpoint that fails costs its container a restart, so no other workload risks that."""
    if may_use_files(plan):
        atomicfile.write(_failure_note(plan), str(plan.container.pod))


def _failure_note(plan: Plan) -> str:
    return os.path.join(plan.settings.state_dir, f"custom-storage-failed-{plan.driver}")


@contextmanager
def parked(
    plan: Plan, init: int, state: GpuState, pids: tuple[int, ...], files: str = ""
) -> Iterator[GpuState]:
    """Yields the state with the size that the copy really has. `state` has NVML's estimate.

    With `files`, the copy goes to the snapshot in that directory, and not into the processes.
    """
    before = sum(map(procfs.resident_bytes, pids))
    storage = Storage(tuple(gpu.uuid for gpu in state.gpus), files, state.pids) if files else None
    with _driver(plan, init, state.memory) as driver, passes.parked(driver, pids, storage):
        grown = sum(map(procfs.resident_bytes, pids)) - before
        if storage:
            yield msgspec.structs.replace(state, memory=max(0, grown), has_map=True)
        else:
            yield msgspec.structs.replace(state, memory=grown) if grown > 0 else state


def leave_gpus(plan: Plan, init: int, state: GpuState, pids: tuple[int, ...]) -> None:
    """For a sleep, during which no helper keeps the driver open."""
    with _driver(plan, init, state.memory) as driver:
        passes.park(driver, pids)


def return_to_gpus(plan: Plan, init: int, state: GpuState, pids: tuple[int, ...]) -> None:
    with _driver(plan, init, state.memory) as driver:
        passes.resume(driver, pids)


def unwind(plan: Plan, init: int) -> None:
    if not plan.container.gpus:
        return
    with Driver(plan.settings) as driver:
        inventory = driver.inventory()
        pids = passes.find(driver, users.speaking_our_protocol(processes.tree(init), inventory))
    most = sum(device.free + device.used for device in map(inventory.device, plan.container.gpus))
    with _driver(plan, init, most) as driver:
        passes.unwind(driver, pids)


@contextmanager
def _driver(plan: Plan, init: int, memory: int) -> Iterator[Driver]:
    with job_file.opened(plan.container, init) as job, Driver(plan.settings, job, memory) as driver:
        yield driver
