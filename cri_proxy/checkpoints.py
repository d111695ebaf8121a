"""The kubelet's checkpoint API, for the containers that have a plan."""

import asyncio
import datetime
import os

import grpc
import msgspec

from warmpod.api.errors import printable
from warmpod.api.events import ADVICE, Outcome
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.containerd import Containerd
from warmpod.cri_proxy.forward import CallError
from warmpod.lifecycle.plan import StateDir
from warmpod.linux import atomicfile
from warmpod.snapshot import archive


async def write(
    containerd: Containerd, folder: StateDir, request: cri.CheckpointContainerRequest
) -> CallError | None:
    """Returns what the caller is to be told, if it failed."""
    if not os.path.isabs(request.location) or not os.path.isdir(os.path.dirname(request.location)):
        problem = f"{printable(request.location)} must be an absolute path in a folder that exists"
        return CallError(grpc.StatusCode.INVALID_ARGUMENT, problem)
    order = f"{folder.checkpoint_order}.{os.urandom(4).hex()}"
    atomicfile.write(order, await _order(containerd, folder, request))
    # A dump is not stopped half-way for a caller that has left.
    problem = await asyncio.shield(_run(folder, order))
    code = grpc.StatusCode.FAILED_PRECONDITION
    return CallError(code, f"warmpod: {problem}") if problem else None


async def _run(folder: StateDir, order: str) -> str:
    process = await tasks.shim("checkpoint", folder, order)
    assert process.stdout
    report = await process.stdout.read()
    status = await process.wait()
    atomicfile.remove(order)
    tasks.spawn("settling a container", tasks.settle(folder))
    if report:
        outcome = msgspec.json.decode(report, type=Outcome)
        return f"{outcome.detail}. {ADVICE[outcome.reason] if outcome.reason else ''}"
    return f"the checkpoint ended with status {status}; see warmpod's log" if status else ""


async def _order(
    containerd: Containerd, folder: StateDir, request: cri.CheckpointContainerRequest
) -> archive.CheckpointRequest:
    plan, status = folder.read_plan(), (await containerd.container(request.container_id)).status
    container, utc = plan.container, datetime.timezone.utc
    config = {
        "id": container.id,
        "name": container.name,
        "rootfsImage": status.image.image,
        "rootfsImageName": status.image.image,
        "rootfsImageRef": status.image_ref,
        "runtime": "io.containerd.runc.v2",
        "createdTime": datetime.datetime.fromtimestamp(status.created_at / 1e9, utc).isoformat(),
        "checkpointedTime": datetime.datetime.now(utc).isoformat(),
    }
    times = {"CreatedAt": status.created_at, "StartedAt": status.started_at}
    driver = plan.host.driver if plan.host else ""
    return archive.CheckpointRequest(
        request.location, config, times, driver, max(0, request.timeout)
    )
