"""How much memory a container needs on its GPUs, and whether they have that much."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from warmpod.api.settings import Settings
from warmpod.gpu import devices
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import Inventory
from warmpod.gpu.schedule import UNKNOWN
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import GpuClaim, Phase, Undo, replace
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import processes
from warmpod.snapshot.host import Gpu
from warmpod.snapshot.manifest import GpuState

PAUSED = "another container on its GPU was still being captured, or waking"
_POLL = 0.1


def by_uuid(gpus: Iterable[Gpu], sizes: Iterable[int]) -> dict[str, int]:
    return {gpu.uuid: size for gpu, size in zip(gpus, sizes, strict=False)}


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
    plan: Plan, driver: Driver, wanted: Mapping[Gpu, int], require_time: Callable[[str], None]
) -> Mapping[Gpu, int]:
    """A paused container's memory looks free. If another took it, the paused one would be killed.

    So this waits for a pause to end, unless what is wanted fits beside all of that memory.
    `require_time` raises to give up.
    """
    while True:
        claims, inventory = claims_and_inventory(plan.settings, driver)
        # The claims of starts are for the queue, which this start has passed.
        paused = [claim for claim in claims.values() if claim.is_granted and not claim.until]
        reserved = {gpu: sum(claim.needs.get(gpu.uuid, 0) for claim in paused) for gpu in wanted}
        left = {gpu: inventory.device(gpu).free - reserved[gpu] for gpu in wanted}
        if all(max(0, left[gpu]) >= wanted[gpu] for gpu in wanted if reserved[gpu]):
            return left
        require_time(PAUSED)
        time.sleep(_POLL)


def claims_and_inventory(
    settings: Settings, driver: Driver
) -> tuple[dict[str, GpuClaim], Inventory]:
    """The claims are by container id."""
    before = _claims(settings)
    inventory = driver.inventory()
    # A pause may have begun or ended meanwhile. One that begins later is counted as in use.
    granted = {name: claim for name, claim in before.items() if claim.is_granted}
    return _claims(settings) | granted, inventory


def _claims(settings: Settings) -> dict[str, GpuClaim]:
    found = {}
    for folder in StateDir.all(settings):
        # A container may be removed at any time, and a newer release's records cannot be read.
        with suppress(OSError, ValueError):
            if claim := _claim_of(folder):
                found[folder.container_id] = claim
    return found


def _claim_of(folder: StateDir) -> GpuClaim | None:
    state = folder.read_state()
    if state.is_killed or state.phase is Phase.STOPPED:
        return None
    # A capture claims by its undo records, so the memory stays reserved if its worker dies.
    if state.undo & {Undo.HOOKS, Undo.THAW}:
        gpus = folder.read_plan().container.gpus
        # A checkpoint notes no size.
        sizes = state.gpu_use if state.phase is Phase.PAUSED else ()
        return GpuClaim(by_uuid(gpus, sizes or [UNKNOWN] * len(gpus)), is_granted=True)
    claim = state.gpu_claim
    if claim is None or 0 < claim.until < time.monotonic():
        return None
    return replace(claim, is_stopping=state.is_stopping)
