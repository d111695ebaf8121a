"""How much memory a container needs on its GPUs, and whether they have that much."""

import math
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
_POLL = 0.1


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
    plan: Plan,
    driver: Driver,
    wanted: Mapping[Gpu, int | None],
    require_time: Callable[[str], None],
) -> Mapping[Gpu, float]:
    """A paused container's memory looks free. If another took it, the paused one would be killed.

    So this waits for a pause to end, unless what is wanted fits beside all of that memory. None
    stands for an unknown size. `require_time` raises to give up.
    """
    while True:
        before = _reserved(plan, wanted)
        inventory = driver.inventory()
        # A pause may have begun or ended meanwhile. One that begins later is counted as in use.
        reserved = before | _reserved(plan, wanted)
        left = {gpu: inventory.device(gpu).free - reserved.get(gpu, 0) for gpu in wanted}
        if all(left[gpu] >= (wanted[gpu] or math.inf) for gpu in reserved):
            return left
        require_time(PAUSED)
        time.sleep(_POLL)


def _reserved(plan: Plan, gpus: Collection[Gpu]) -> dict[Gpu, float]:
    """By the undo records, so that the memory stays reserved if the capture's worker dies."""
    found: dict[Gpu, float] = {}
    for folder in StateDir.all(plan.settings):
        # A container may be removed at any time, and a newer release's records cannot be read.
        with suppress(OSError, ValueError):
            state = folder.read_state()
            is_gone = state.is_killed or state.phase is Phase.STOPPED
            is_paused = state.undo & {Undo.HOOKS, Undo.THAW} and not is_gone
            if is_paused and folder.container_id != plan.container.id:
                # A checkpoint notes no size.
                sizes = iter(state.gpu_use if state.phase is Phase.PAUSED else ())
                for gpu in folder.read_plan().container.gpus:
                    found[gpu] = found.get(gpu, 0) + next(sizes, math.inf)
    return {gpu: size for gpu, size in found.items() if gpu in gpus}
