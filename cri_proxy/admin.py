"""`warmpod capture`, as the proxy serves it."""

import asyncio
import logging
from typing import Any

import grpc
import msgspec

from warmpod.api import annotations
from warmpod.api.admin import METHOD, CaptureRequest
from warmpod.api.errors import SnapshotError, WarmpodError, as_snapshot_error, quoted
from warmpod.api.events import Event, Outcome, Reason
from warmpod.cri_proxy.donors import Donors
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.inspector import Inspector
from warmpod.lifecycle.plan import Plan, StateDir
from warmpod.linux import atomicfile
from warmpod.store.local import ON_DEMAND

log = logging.getLogger(__name__)


class Demands(grpc.GenericRpcHandler):
    def __init__(self, inspector: Inspector, donors: Donors) -> None:
        self._inspector, self._donors = inspector, donors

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
        folder, plan = await self._running(asked)
        store, namespace = self._donors.catalog.store, plan.container.pod.namespace
        for other in await asyncio.to_thread(store.find, namespace, "", ON_DEMAND):
            if asked.name and other.manifest and other.manifest.name == asked.name:
                raise WarmpodError(
                    f"Snapshot {other.id} already has the name {quoted(asked.name)}",
                    "Give another name, or remove that one.",
                )
        subject = await self._inspector.subject(
            folder, atomicfile.read(folder.origin, CreateRecord)
        )
        assert subject
        capture = await self._donors.on_demand(folder, subject, plan, asked.name)
        failed = Outcome(Event.NOT_CAPTURED, "the capture broke off", Reason.INTERNAL_ERROR)
        return await asyncio.shield(capture.ending) or failed

    async def _running(self, asked: CaptureRequest) -> tuple[StateDir, Plan]:
        found = {}
        for folder in StateDir.all(self._inspector.settings):
            try:
                plan = folder.read_plan()
            except (OSError, ValueError):
                continue
            container = plan.container
            is_meant = str(container.pod) == asked.pod and asked.container in ("", container.name)
            if is_meant and await self._inspector.containerd.is_running(container.id):
                found[container.name] = folder, plan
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
