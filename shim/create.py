"""What the wrapper runs in place of `runc create`, for a container that has a plan.

If this fails in any way, the wrapper runs `undo` and then the runtime itself.
"""

import os
import signal
import socket
import sys

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.events import Event, Reason
from warmpod.gpu import job_file
from warmpod.lifecycle.plan import Plan, StateDir
from warmpod.linux import atomicfile, cgroups, syscalls
from warmpod.shim import agents, restore, rollback
from warmpod.shim.oci import criu, spec
from warmpod.shim.oci.runc import Launch, Runc

_CAPTURE_SET_UP = 60


def main(folder: StateDir, runtime: str, *arguments: str) -> int:
    parent = os.getppid()
    # When containerd gives up on a call, it kills the wrapper alone.
    signal.signal(signal.SIGTERM, _cancelled)
    syscalls.signal_when_parent_dies(signal.SIGTERM)
    launch = Launch(runtime, arguments)
    atomicfile.write(folder.launch, launch)
    plan, runc = folder.read_plan(), Runc(folder, launch)
    original = spec.original(folder, launch.bundle)
    criu.configure_dump(folder)
    if not plan.restore and not plan.capture:
        spec.write(launch.bundle, spec.for_cold_start(original, folder, plan))
        runc.create()
        return 0
    try:
        agents.prepare(folder, plan)
        if plan.restore:
            whole = spec.injected(folder, original)
            edited = spec.for_snapshot(whole, folder, plan)
            spec.write(launch.bundle, cgroups.with_own_mounts(edited))
            atomicfile.write(folder.outcome, restore.run(folder, plan, runc, whole))
            atomicfile.write_bytes(folder.restored, b"")
        else:
            spec.write(launch.bundle, spec.for_snapshot(original, folder, plan))
            init = runc.create()
            if plan.container.has_cuda_job:
                job_file.create(init, plan.settings.gpu.driver_root)
            _hand_to_capture(folder, init)
        return 0
    except Exception as error:  # noqa: BLE001 - any failure ends in a cold start
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not isinstance(error, SnapshotError):
            # Not the traceback module, whose import would add 20 ms to every restore.
            sys.excepthook(type(error), error, error.__traceback__)
        _report(folder, plan, as_snapshot_error(error))
        if os.getppid() != parent:
            rollback.main(folder)
        return 1


def _cancelled(*_: object) -> None:
    raise SnapshotError(Reason.INTERRUPTED, "containerd cancelled the start")


def _report(folder: StateDir, plan: Plan, failure: SnapshotError) -> None:
    if plan.restore:
        outcome = failure.outcome(Event.FALLBACK, os.path.basename(plan.restore))
    else:
        outcome = failure.outcome(Event.NOT_CAPTURED)
    atomicfile.write(folder.outcome, outcome)


def _hand_to_capture(folder: StateDir, pid: int) -> None:
    """The container has not run yet. The capture closes the gate and starts watching its files."""
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(_CAPTURE_SET_UP)
        with syscalls.short_path(folder.donor_socket) as path:
            line.connect(path)
        line.sendall(f"{pid}\n".encode())
        # The capture hangs up when it is ready, or has given up. It reports which.
        line.recv(1)
