"""The kubelet's checkpoint API, for the containers that have a plan."""

import datetime
import os

import grpc

from warmpod.api.errors import printable
from warmpod.api.events import ADVICE
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.clients.containerd import Containerd
from warmpod.cri_proxy.forward import CallError
from warmpod.cri_proxy.supervision.supervisor import Supervisor
from warmpod.lifecycle.plan import Plan
from warmpod.snapshot import archive


async def write(
    containerd: Containerd,
    supervisor: Supervisor,
    plan: Plan,
    request: cri.CheckpointContainerRequest,
) -> CallError | None:
    """Returns what the caller is to be told, if it failed."""
    if not os.path.isabs(request.location) or not os.path.isdir(os.path.dirname(request.location)):
        problem = f"{printable(request.location)} must be an absolute path in a folder that exists"
        return CallError(grpc.StatusCode.INVALID_ARGUMENT, problem)
    done = await supervisor.checkpoint(await _job(containerd, plan, request))
    if done.reason is None:
        return None
    message = f"warmpod: {done.detail}. {ADVICE[done.reason]}"
    return CallError(grpc.StatusCode.FAILED_PRECONDITION, message)


async def _job(
    containerd: Containerd, plan: Plan, request: cri.CheckpointContainerRequest
) -> archive.CheckpointRequest:
    status = (await containerd.container(request.container_id)).status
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
    driver = plan.driver
    return archive.CheckpointRequest(
        request.location, config, times, driver, max(0, request.timeout)
    )
