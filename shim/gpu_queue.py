"""The queue for the node's GPUs. Claims are in the state records, so they outlive any process.

Of the workers that wait, the one that holds the queue's lock is its owner. It alone decides, for
all of them, and it hands over when its own claim is granted. So the queue needs no proxy.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration, format_size
from warmpod.gpu import devices, room, schedule
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import Inventory
from warmpod.gpu.schedule import Holder
from warmpod.lifecycle import sleep_calls
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.sleep_calls import SleepCall
from warmpod.lifecycle.state import ContainerState, GpuClaim, replace
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import locks, processes, syscalls

_POLL, _STATUS_WAIT = 0.03, 0.5


def wait(
    settings: Settings, folder: StateDir, claim: GpuClaim, patience: Callable[[], float]
) -> None:
    """Returns once the claim is granted. It stays in the state record. Raises GPU_FULL."""
    folder.set(gpu_claim=claim)
    began = time.monotonic()
    path = os.path.join(settings.run_dir, "gpu-queue.lock")
    with (
        syscalls.closing(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)) as lock,
        Driver(settings) as driver,
    ):
        owner = _QueueOwner(settings, driver)
        while True:
            # Another worker may be the owner.
            if locks.take(lock):
                owner.decide()
            current = folder.read_state().gpu_claim
            if current is None or current.is_granted:
                return
            if time.monotonic() - began > patience():
                needs = ", ".join(f"{format_size(n)} on {gpu}" for gpu, n in claim.needs.items())
                detail = f"after {format_duration(patience())}, there was no room for {needs}"
                raise SnapshotError(Reason.GPU_FULL, detail)
            time.sleep(_POLL)


def wait_to_wake(folder: StateDir, plan: Plan, patience: Callable[[], float]) -> None:
    """Claim what the container has freed. After a worker's death, its claim keeps its place."""
    state = folder.read_state()
    needs = room.by_uuid(plan.container.gpus, state.gpu_use)
    if not (state.gpu_claim and state.gpu_claim.is_granted):
        wait(plan.settings, folder, state.gpu_claim or GpuClaim(needs, time.monotonic()), patience)


def granted(state: ContainerState) -> ContainerState:
    return replace(state, gpu_claim=state.gpu_claim and replace(state.gpu_claim, is_granted=True))


class _QueueOwner:
    def __init__(self, settings: Settings, driver: Driver) -> None:
        self._settings, self._driver = settings, driver
        # The calls that tell containers to sleep. Each ends when its container has left the GPU.
        self._calls: dict[str, tuple[threading.Thread, GpuClaim]] = {}

    def decide(self) -> None:
        leaving = {name: claim for name, (call, claim) in self._calls.items() if call.is_alive()}
        claims, inventory = room.claims_and_inventory(self._settings, self._driver)
        claims = leaving | claims
        wanted = {gpu for claim in claims.values() if not claim.is_granted for gpu in claim.needs}
        holders = {}
        for folder in StateDir.all(self._settings):
            name = folder.container_id
            if name not in claims and (holder := _holder(folder, wanted, inventory)):
                holders[name] = holder
        # A GPU that has fallen off the bus has no room.
        free = dict.fromkeys(wanted, 0) | {each.gpu.uuid: each.free for each in inventory.devices}
        turn = self._settings.sleep.turn
        self._carry_out(schedule.decide(free, claims, holders, time.monotonic(), turn), holders)

    def _carry_out(self, decision: schedule.Decision, holders: Mapping[str, Holder]) -> None:
        for name in decision.granted:
            # The container may have been removed.
            with suppress(FileNotFoundError):
                StateDir.of(self._settings, name).update(granted)
        for name in decision.put_to_sleep:
            call = SleepCall.YIELD if holders[name].is_idle else SleepCall.DRAIN
            about = StateDir.of(self._settings, name), call, self._settings.sleep.wake_timeout
            thread = threading.Thread(target=sleep_calls.ask, args=about, daemon=True)
            self._calls[name] = thread, GpuClaim(dict(holders[name].held), is_granted=True)
            thread.start()


def _holder(folder: StateDir, wanted: set[str], inventory: Inventory) -> Holder | None:
    # A container may be removed at any time, and a newer release's records cannot be read.
    with suppress(OSError, ValueError):
        gpus = folder.read_plan().container.gpus if sleep_calls.has_worker(folder) else ()
        if wanted.isdisjoint(gpu.uuid for gpu in gpus):
            return None
        status = sleep_calls.ask(folder, SleepCall.STATUS, _STATUS_WAIT)
        if status and status.is_awake and status.may_sleep:
            sizes = devices.memory_of(processes.tree(status.init), gpus, inventory)
            held = room.by_uuid(gpus, sizes)
            return Holder(held, status.is_idle, status.last_used, status.awake_since)
    return None
