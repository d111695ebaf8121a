"""The worker that holds a starting container's turn on its GPUs, until it has taken its memory."""

import os
import time
from contextlib import suppress

from warmpod.api.errors import SnapshotError
from warmpod.gpu import room, schedule
from warmpod.lifecycle import messages, steps
from warmpod.lifecycle.plan import Plan, RestorePlan
from warmpod.lifecycle.state import GpuClaim, Phase
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.linux import processes, syscalls
from warmpod.shim import gpu_queue
from warmpod.shim.net import readiness
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.prober import Prober
from warmpod.shim.oci.runc import Runc
from warmpod.shim.supervision import Supervision
from warmpod.snapshot import ondisk

# Of `sleep.wake_timeout`: how long a start may keep the wakes behind it waiting.
_LONGEST_SHARE = 0.5
_POLL = 0.05
_UNDER_WAY = (Phase.PLANNED, Phase.GATED, Phase.PAUSED, Phase.RESTORING)


def main(folder: StateDir, supervision: Supervision) -> None:
    plan, patience = folder.read_plan(), supervision.receive(float)
    claim = _claim(plan)
    # A claim that has run out is no longer in the queue.
    patience = min(patience, (claim.until - claim.since) / 2)
    steps.begin(Step.TAKE_TURN, claim.until - claim.since)
    try:
        try:
            gpu_queue.wait(plan.settings, folder, claim, lambda: patience)
        except SnapshotError:
            # It starts all the same. If there is no room, the start itself will say so.
            folder.update(gpu_queue.granted)
        supervision.say(messages.Listening())
        # The container may have failed to start, or may exit at any time.
        with suppress(SnapshotError, OSError):
            supervision.receive(messages.Proceed)
            _await_memory(folder, plan, supervision, claim.until)
    finally:
        folder.update(lambda now: now.without_start_claim())
    supervision.say(messages.Done())


def _claim(plan: Plan) -> GpuClaim:
    now, gpus = time.monotonic(), plan.container.gpus
    until = now + _LONGEST_SHARE * plan.settings.sleep.wake_timeout
    manifest = (
        ondisk.load(plan.snapshot, "", "").manifest if isinstance(plan, RestorePlan) else None
    )
    if manifest and manifest.gpu.gpus:
        needs = room.needs(manifest.gpu, gpus)
        return GpuClaim(room.by_uuid(needs, needs.values()), now, until)
    return GpuClaim({gpu.uuid: schedule.UNKNOWN for gpu in gpus}, now, until, is_cold=True)


def _await_memory(folder: StateDir, plan: Plan, supervision: Supervision, until: float) -> None:
    """A container is taken to have its memory once it is restored, or ready."""
    runc, container = Runc(folder), plan.container
    if not (init := runc.pid()):
        return
    with syscalls.closing(os.pidfd_open(init)) as handle:
        while folder.read_state().phase in _UNDER_WAY:
            if supervision.wait(handle, _POLL) or time.monotonic() > until:
                return
    state = folder.read_state()
    if container.ready and not state.restored_at and state.phase is not Phase.PACKING:
        with PodNetwork(processes.namespace(init, "net")) as pod:
            start_up = readiness.StartUp(container, init, Prober(pod, runc, container.addresses))
            limit = until - time.monotonic()
            readiness.wait(container.ready, start_up.check, init, supervision, limit)
