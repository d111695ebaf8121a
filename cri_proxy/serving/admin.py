"""`warmpod capture`, as the proxy serves it."""

import asyncio
import logging
from typing import Any

import grpc
import msgspec

from warmpod.api import annotations
from warmpod.api.admin import METHOD, CaptureRequest
from warmpod.api.errors import SnapshotError, WarmpodError, as_snapshot_error, quoted
from warmpod.api.events import Event, Outcome
from warmpod.cri_proxy.clients.containerd import Containerd
from warmpod.cri_proxy.supervision.registry import Supervisors
from warmpod.cri_proxy.supervision.supervisor import Supervisor
from warmpod.store.local import ON_DEMAND, Store

log = logging.getLogger(__name__)


class CaptureService(grpc.GenericRpcHandler):
    def __init__(self, supervisors: Supervisors, containerd: Containerd, store: Store) -> None:
        self._supervisors, self._containerd, self._store = supervisors, containerd, store

    def service(self, details: Any) -> Any:
        if details.method != METHOD:
            return None
        return grpc.unary_unary_rpc_method_handler(self._handle)

    async def _handle(self, request: bytes, context: Any) -> bytes:
        try:
            outcome = await self._capture(msgspec.json.decode(request, type=CaptureRequest))
        except SnapshotError as failure:
            outcome = failure.outcome(Event.NOT_CAPTURED)
        except WarmpodError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except Exception as error:
            log.exception("a capture on demand failed")
            outcome = as_snapshot_error(error).outcome(Event.NOT_CAPTURED)
        return msgspec.json.encode(outcome)

    async def _capture(self, asked: CaptureRequest) -> Outcome:
        supervisor = await self._running(asked)
        namespace = supervisor.record.pod.namespace
        for other in await asyncio.to_thread(self._store.find, namespace, "", ON_DEMAND):
            if asked.name and other.manifest and other.manifest.name == asked.name:
                raise WarmpodError(
                    f"Snapshot {other.id} already has the name {quoted(asked.name)}",
                    "Give another name, or remove that one.",
                )
        async with supervisor.awake():
            return await supervisor.capture_now(asked.name)

    async def _running(self, asked: CaptureRequest) -> Supervisor:
        found = {}
        for container_id, supervisor in list(self._supervisors.by_id.items()):
            record = supervisor.record
            is_meant = str(record.pod) == asked.pod and asked.container in ("", record.name)
            if is_meant and supervisor.plan and await self._containerd.pid(container_id):
                found[record.name] = supervisor
        if not found:
            which = f"container {quoted(asked.container)}" if asked.container else "container"
            raise WarmpodError(
                f"warmpod handles no running {which} of pod {quoted(asked.pod)} on this node",
                f"Run this on the pod's node. The pod needs {annotations.PREFIX}snapshot, which"
                " may be restore, from its start.",
            )
        if len(found) > 1:
            raise WarmpodError(
                f"Pod {quoted(asked.pod)} has several containers that warmpod handles",
                f"Choose one of {', '.join(sorted(found))} with --container.",
            )
        return next(iter(found.values()))
