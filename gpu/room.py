"""How much memory a container needs on its GPUs, and whether they have that much."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from warmpod.gpu import devices
from warmpod.gpu.client import Driver
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import Phase, Undo
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import processes
from warmpod.snapshot.host import Gpu
from warmpod.snapshot.manifest import GpuState

PAUSED = "another container on its GPU was still being captured"
_POLL = 0.02


def in_use(plan: Plan, init: int) -> tuple[int, ...]:
    """On each of the running container's GPUs."""
    if not plan.container.gpus:
        return ()
    with Driver(plan.settings) as driver:
        inventory = driver.inventory()
    return devices.memory_of(processes.tree(init), plan.container.gpus, inventory)


def needs(saved: GpuState, gpus: tuple[Gpu, ...]) -> dict[Gpu, int]:
    """What a restored container takes on each of its own GPUs."""
    places = devices.counterparts(saved.gpus, gpus)
    even_shares = [saved.memory // len(places) for _ in places]
    return dict(zip(places, saved.memory_by_gpu or even_shares, strict=True))


def free(
    plan: Plan, driver: Driver, gpus: Collection[Gpu], require_time: Callable[[str], None]
) -> Mapping[Gpu, int]:
    """Waits for any capture on these GPUs. `require_time` raises to give up.

    A paused container's memory looks free. If another took it, the paused one would be killed.
    """
    while True:
        if not _is_any_paused(plan, gpus):
            inventory = driver.inventory()
            # A pause may have begun meanwhile. One that begins later is already counted.
            if not _is_any_paused(plan, gpus):
                return {gpu: inventory.device(gpu).free for gpu in gpus}
        require_time(PAUSED)
        time.sleep(_POLL)


def _is_any_paused(plan: Plan, gpus: Collection[Gpu]) -> bool:
    """The undo records hold the GPU, so it stays held if the capture's worker dies."""
    for folder in StateDir.all(plan.settings):
        # A container may be removed at any time, and a newer release's records cannot be read.
        with suppress(OSError, ValueError):
            state = folder.read_state()
            is_gone = state.is_killed or state.phase is Phase.STOPPED
            is_paused = state.undo & {Undo.HOOKS, Undo.THAW} and not is_gone
            is_other = folder.container_id != plan.container.id
            if is_paused and is_other and set(gpus) & set(folder.read_plan().container.gpus):
                return True
    return False
