"""What takes the place of `runc create`, for a container that has a plan.

If this fails in any way, the wrapper runs `rollback` and then the runtime itself.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warmpod.api.errors import Overdue, SnapshotError, as_snapshot_error
from warmpod.api.events import Reason
from warmpod.api.units import format_duration
from warmpod.gpu import job_file
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import CapturePlan, ColdPlan, Plan, RestorePlan
from warmpod.lifecycle.state import Phase, replace
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.linux import atomicfile, cgroups, syscalls
from warmpod.linux.oci import Spec
from warmpod.shim.fs import journal, site_hook
from warmpod.shim.oci import criu, spec
from warmpod.shim.oci.runc import Launch, Runc
from warmpod.shim.restoring import restore
from warmpod.shim.restoring.detachment import Detachment
from warmpod.shim.restoring.wrapper_link import WrapperLink
from warmpod.shim.starting import rollback
from warmpod.shim.workload import agents

_CAPTURE_SET_UP = 60


def main(folder: StateDir, runtime: str, *arguments: str) -> int:
    parent = os.getppid()
    # When containerd gives up on a call, it kills the wrapper alone.
    syscalls.signal_when_parent_dies(signal.SIGTERM)
    if by_plan(folder, Runc(folder, Launch(runtime, arguments)), None):
        return 0
    if os.getppid() != parent:
        rollback.main(folder)
    return 1


def by_plan(folder: StateDir, runc: Runc, link: WrapperLink | None) -> bool:
    """False if the container is yet to be rolled back. A restore needs a link."""
    signal.signal(signal.SIGTERM, _cancelled)
    atomicfile.write(folder.launch, launch := runc.launch)
    steps.begin(Step.CREATE)
    plan, original = folder.read_plan(), spec.original(folder, launch.bundle)
    criu.configure_dump(folder)
    # The supervisor gives up on a start that takes too long, and may have done so already.
    if isinstance(plan, RestorePlan) and not link:
        detail = "its worker has died, or the node lacks sh, setsid or nsenter"
        rollback.record(folder, plan, SnapshotError(Reason.INTERRUPTED, detail))
    if isinstance(plan, ColdPlan) or folder.read_state().phase is not Phase.PLANNED:
        if link:
            return False
        if isinstance(plan, ColdPlan) and plan.fingerprint and plan.container.lineage:
            agents.prepare(folder, plan)
            _create_with_agent(folder, plan, runc, original)
        else:
            spec.write(launch.bundle, spec.for_cold_start(original, folder, plan))
            runc.create()
        return True
    try:
        agents.prepare(folder, plan)
        if isinstance(plan, RestorePlan):
            assert link
            _restore(folder, plan, runc, original, link)
        else:
            _create_for_capture(folder, plan, runc, original)
        return True
    except Exception as error:  # noqa: BLE001 - any failure ends in a cold start
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not isinstance(error, SnapshotError):
            # Not the traceback module, whose import would add 20 ms to every restore.
            sys.excepthook(type(error), error, error.__traceback__)
        rollback.record(folder, plan, as_snapshot_error(error))
        return False


def _restore(
    folder: StateDir, plan: RestorePlan, runc: Runc, original: Spec, link: WrapperLink
) -> None:
    folder.move(Phase.RESTORING)
    whole = spec.injected(folder, original)
    edited = spec.for_snapshot(whole, folder, plan)
    spec.write(runc.launch.bundle, cgroups.with_own_mounts(edited))
    with _until(plan.deadline) as give_up_at:
        detachment = Detachment(folder, plan, link, give_up_at)
        try:
            done = restore.run(folder, plan, runc, whole, detachment)
        finally:
            detachment.end()
    # Until this one write the restore can be taken back, and after it nothing takes it back.
    facts = {"head_start": done.head_start, "post_start": done.post_start}
    folder.update(lambda now: replace(now, **facts).committed(*done.outcomes))
    steps.begin(Step.COMMITTED)
    journal.close(folder)


def _create_with_agent(folder: StateDir, plan: Plan, runc: Runc, original: Spec) -> None:
    spec.write(runc.launch.bundle, spec.for_snapshot(original, folder, plan))
    site_hook.install(spec.rootfs(original, runc.launch.bundle))
    init = runc.create()
    if plan.container.has_cuda_job:
        job_file.create(init, plan.settings.gpu.driver_root)


def _create_for_capture(folder: StateDir, plan: CapturePlan, runc: Runc, original: Spec) -> None:
    _create_with_agent(folder, plan, runc, original)
    # The container has not run yet. The capture closes the gate and starts watching its files.
    with socket.socket(socket.AF_UNIX) as capture:
        capture.settimeout(_CAPTURE_SET_UP)
        with syscalls.short_path(folder.capture_socket) as path:
            capture.connect(path)
        # It hangs up when it is ready, or has given up.
        capture.recv(1)


@contextmanager
def _until(deadline: float) -> Iterator[Callable[[float], None]]:
    """One limit on every step, so that the cold start still fits in the kubelet's call.

    Yields what sets the later limit of a detached restore.
    """
    began, fix = time.monotonic(), "for a large snapshot, raise the kubelet's runtimeRequestTimeout"

    def give_up(*_: object) -> None:
        spent = format_duration(time.monotonic() - began)
        raise Overdue(Reason.RESTORE_FAILED, f"it did not finish within {spent}; {fix}")

    def postpone(limit: float) -> None:
        nonlocal fix
        fix = "on slow storage, raise restore.timeout"
        signal.setitimer(signal.ITIMER_REAL, max(limit - time.monotonic(), 0.001))

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - began, 0.001))
    try:
        yield postpone
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _cancelled(*_: object) -> None:
    raise SnapshotError(Reason.INTERRUPTED, "containerd cancelled the start")
