"""`warmpod capture`, as the proxy serves it."""

import asyncio
import logging
from typing import Any

import grpc
import msgspec

from warmpod import annotations, records
from warmpod.cri_proxy.planning.inspector import Inspector
from warmpod.cri_proxy.planning.origin import Origin
from warmpod.cri_proxy.running.donors import Donors
from warmpod.demand import METHOD, Asked
from warmpod.errors import Refusal, WarmpodError, as_refusal, quoted
from warmpod.plan import Folder, Plan
from warmpod.reasons import Event, Outcome, Reason
from warmpod.store import ON_DEMAND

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
            outcome = await self._capture(msgspec.json.decode(request, type=Asked))
        except Refusal as refusal:
            outcome = refusal.outcome(Event.NOT_CAPTURED)
        except WarmpodError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except Exception as error:
            log.exception("a capture on demand failed")
            outcome = as_refusal(error).outcome(Event.NOT_CAPTURED)
        return msgspec.json.encode(outcome)

    async def _capture(self, asked: Asked) -> Outcome:
        folder, plan = await self._running(asked)
        store, namespace = self._donors.catalog.store, plan.container.pod.namespace
        for other in await asyncio.to_thread(store.find, namespace, "", ON_DEMAND):
            if asked.name and other.manifest and other.manifest.name == asked.name:
                raise WarmpodError(
                    f"Snapshot {other.id} already has the name {quoted(asked.name)}",
                    "Give another name, or remove that one.",
                )
        subject = await self._inspector.subject(folder, records.read(folder.origin, Origin))
        assert subject
        capture = await self._donors.on_demand(folder, subject, plan, asked.name)
        failed = Outcome(Event.NOT_CAPTURED, "the capture broke off", Reason.INTERNAL_ERROR)
        return await asyncio.shield(capture.ending) or failed

    async def _running(self, asked: Asked) -> tuple[Folder, Plan]:
        found = {}
        for folder in Folder.all(self._inspector.settings):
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
