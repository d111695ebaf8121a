"""Try a restore of a snapshot before it is published. No instruction of the program runs.

CRIU restores the processes, stopped and without their packed memory, and they are killed again.
"""

import os
import subprocess
import sys

import msgspec

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import CapturePlan
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.linux import cgroups, locks, page_cache, syscalls
from warmpod.shim.capturing import trial_sandbox
from warmpod.shim.oci import images, spec
from warmpod.shim.oci.runc import Runc
from warmpod.shim.supervision import Supervision
from warmpod.snapshot import volumes
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Layout

_SECONDS = 60
_SPARE_MEMORY = 512 << 20


def require_restorable(
    folder: StateDir,
    plan: CapturePlan,
    staged: Layout,
    manifest: Manifest,
    init: int,
    writes_to_volume: bool,
    supervision: Supervision,
) -> None:
    """Raises SnapshotError only if the runtime or CRIU refuses the snapshot."""
    launch = Runc(folder).launch
    original = spec.injected(folder, spec.original(folder, launch.bundle))
    config = spec.for_snapshot(original, folder, plan)
    limits = (config["linux"].get("resources") or {}).get("hugepageLimits") or []
    has_room = page_cache.available_memory() > cgroups.memory(init) + _SPARE_MEMORY
    # The sandbox cannot stand in for these, and must not touch the real ones.
    needs_the_pod = (
        any(limit["limit"] for limit in limits)
        or any(volumes.mounts_below(plan.container.volumes).values())
        or writes_to_volume
        or images.reaches_outside(staged.images)
    )
    if not plan.settings.capture.trial or needs_the_pod or not has_room:
        return
    os.makedirs(place := os.path.join(plan.settings.run_dir, "trial"), mode=0o700, exist_ok=True)
    order = trial_sandbox.TrialOrder(
        launch, config, plan.container, staged.path, place, manifest.scratch
    )
    steps.begin(Step.TRIAL, 3 * _SECONDS)
    with syscalls.closing(os.open(place, os.O_RDONLY)) as lock:
        # One at a time on the node, because all use the same cgroup.
        if locks.take(lock, patience=_SECONDS / 10):
            supervision.check()
            _run(order, supervision)


def _run(order: trial_sandbox.TrialOrder, supervision: Supervision) -> None:
    command, pipe = [sys.executable, "-I", "-m", trial_sandbox.__name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        assert child.stdin
        try:
            child.stdin.write(msgspec.json.encode(order) + b"\n")
            child.stdin.flush()
            with syscalls.closing(os.pidfd_open(child.pid)) as handle:
                supervision.wait(handle, _SECONDS)
        finally:
            child.kill()
        verdict, complaints = (text.decode(errors="replace") for text in child.communicate())
    if child.returncode == trial_sandbox.REFUSED:
        detail = f"a trial restore failed, so the snapshot was not kept: {printable(verdict)}"
        raise SnapshotError(Reason.RESTORE_FAILED, detail)
    if child.returncode:
        cause = printable("".join(complaints.splitlines()[-1:]) or "it took too long")
        print(f"no trial restore for {order.container.pod}: {cause}", file=sys.stderr)
