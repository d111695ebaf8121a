"""The GPU memory that a container may take."""

import os
from types import SimpleNamespace

import pytest

from warmpod.gpu import room
from warmpod.gpu.messages import Device, Inventory
from warmpod.lifecycle.plan import ColdPlan, Container, Pod
from warmpod.lifecycle.state import GpuClaim, Phase, Undo
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile
from warmpod.snapshot.host import Gpu

GPU, OTHER = Gpu("GPU-0", 0, "H100"), Gpu("GPU-1", 1, "H100")
PAUSED = {"phase": Phase.PAUSED, "undo": frozenset({Undo.HOOKS}), "gpu_use": (30,)}


def plan_on(node, gpu, digit):
    container = Container(id=digit * 64, name="", pod=Pod("", "", ""), gpus=(gpu,))
    return ColdPlan(settings=node, container=container)


@pytest.mark.parametrize(
    ("state", "gpu", "wanted", "free"),
    [
        (PAUSED, GPU, 50, 50),
        (PAUSED, GPU, 51, None),
        ({"gpu_claim": GpuClaim({"GPU-0": 30}, is_granted=True)}, GPU, 51, None),
        ({"gpu_claim": GpuClaim({"GPU-0": 30})}, GPU, 80, 80),
        (PAUSED, OTHER, 80, 80),
        (PAUSED | {"is_killed": True}, GPU, 80, 80),
        (PAUSED | {"undo": frozenset()}, GPU, 80, 80),
        ({"phase": Phase.RUNNING, "undo": frozenset({Undo.THAW})}, GPU, 1, None),
    ],
)
def test_paused_neighbours_memory_is_not_free(node, state, gpu, wanted, free):
    neighbour = plan_on(node, gpu, "a")
    os.makedirs((folder := StateDir.of(node, neighbour.container.id)).path)
    folder.set(**state)
    atomicfile.write(folder.plan, neighbour)
    driver = SimpleNamespace(inventory=lambda: Inventory(devices=(Device(GPU, 80, 0),)))

    def give_up(_):
        raise TimeoutError

    def ask():
        return room.free(plan_on(node, GPU, "b"), driver, {GPU: wanted}, give_up)[GPU]

    if free is None:
        with pytest.raises(TimeoutError):
            ask()
    else:
        assert ask() == free
