"""Plan a container's start before containerd makes it, and follow it up afterwards."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from warmpod.api.annotations import Annotations, Mode
from warmpod.api.errors import SnapshotError, as_snapshot_error, printable
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.captures import Capture
from warmpod.cri_proxy.donors import Donors
from warmpod.cri_proxy.gpu_helper import GpuHelper
from warmpod.cri_proxy.health import Probation
from warmpod.cri_proxy.planning import choice, describe
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.describe import ContainerInfo
from warmpod.cri_proxy.planning.inspector import Inspector
from warmpod.cri_proxy.planning.pods import Pods
from warmpod.cri_proxy.pulls import Pulls
from warmpod.cri_proxy.restore_queue import RestoreQueue
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.lifecycle.plan import Plan, StateDir
from warmpod.linux import atomicfile
from warmpod.snapshot.ondisk import Snapshot

log = logging.getLogger(__name__)

# Of the time that the kubelet allows a call: for planning, and kept back for a cold start.
_PLANNING_SHARE = 0.4
_COLD_SHARE = 0.125
# Of the time for planning: how long a start may wait for a fetch, or for its turn.
_WAITING_SHARE = 0.75
# After these misses the cluster needs no capture, and after those the store cannot elect a donor.
_EXISTS_ELSEWHERE = (Reason.FETCH_TOO_SLOW, Reason.DISK_FULL, Reason.INTERRUPTED)
_NO_STORE = (Reason.STORE_UNAVAILABLE, Reason.NODE_NOT_SET_UP)
# A failed restore that is not the snapshot's fault.
_CIRCUMSTANCES = (
    Reason.FILES_CHANGED,
    Reason.GPU_FULL,
    Reason.HOST_DIFFERS,
    Reason.DISK_FULL,
    Reason.MEMORY_LIMIT,
    Reason.NODE_NOT_SET_UP,
    Reason.NO_SNAPSHOT,
    Reason.SNAPSHOT_UNUSABLE,
)
_MAX_LOG = 8000

replace = msgspec.structs.replace


@dataclass
class Start:
    folder: StateDir
    subject: ContainerInfo
    plan: Plan
    fetched: int = 0
    snapshot: Snapshot | None = None
    capture: Capture | None = None
    end_turn: Callable[[], None] | None = None


@dataclass
class Starts:
    settings: Settings
    secret: bytes
    inspector: Inspector
    pods: Pods
    catalog: Catalog
    donors: Donors
    probation: Probation
    reporter: Reporter
    resident: GpuHelper
    fetches: Pulls
    queue: RestoreQueue

    async def prepare(self, folder: StateDir, seconds: float) -> Start | None:
        """None for a container that warmpod has nothing to do with."""
        asked = time.monotonic()
        deadline = asked + seconds * (1 - _COLD_SHARE)
        origin = atomicfile.read(folder.origin, CreateRecord)
        try:
            subject = await self.inspector.subject(folder, origin)
        except Exception as error:  # noqa: BLE001 - any failure ends in a cold start
            self._report_miss(origin, _logged(error).outcome(Event.MISS))
            return None
        if subject is None:
            return None
        plan = replace(describe.cold(subject, self.settings), deadline=deadline)
        start, limit = Start(folder, subject, plan), seconds * _PLANNING_SHARE
        try:
            until = time.monotonic() + limit * _WAITING_SHARE
            await asyncio.wait_for(self._plan(subject, start, until), limit)
        except Exception as error:  # noqa: BLE001 - any failure ends in a cold start
            self.abandon(start)
            start = Start(folder, subject, replace(start.plan, restore=None, capture=None))
            self._report_miss(origin, _logged(error).outcome(Event.MISS))
        atomicfile.write(folder.plan, replace(start.plan, asked=asked, planned=time.monotonic()))
        return start

    def abandon(self, start: Start) -> None:
        if start.capture:
            start.capture.abandon()

    async def follow_up(self, start: Start) -> None:
        """Once containerd has answered, even with an error."""
        folder, plan, container = start.folder, start.plan, start.plan.container
        if start.end_turn:
            start.end_turn()
        if os.path.exists(folder.log) and (text := atomicfile.read_text(folder.log)[-_MAX_LOG:]):
            lines = "\n".join(map(printable, text.splitlines()))
            log.warning("%s: the shim said:\n%s", printable(str(container.pod)), lines)
        outcome = folder.read_outcome()
        if start.capture:
            if outcome or not os.path.exists(folder.launch):
                self.abandon(start)
            return
        tasks.spawn("settling a container", tasks.settle(folder))
        if not start.snapshot or not start.snapshot.manifest or not os.path.exists(folder.launch):
            return
        is_restored = os.path.exists(folder.restored)
        if outcome is None or is_restored != (outcome.event is Event.RESTORED):
            detail = "the shim ended without a word"
            outcome = Outcome(Event.FALLBACK, detail, Reason.INTERRUPTED, start.snapshot.id)
        if is_restored:
            self.probation.begin(folder, plan, start.snapshot.manifest.cold_start_seconds)
        elif outcome.reason is Reason.INTERRUPTED:
            tasks.spawn("sweeping", asyncio.to_thread(self.catalog.store.sweep))
        elif outcome.reason not in _CIRCUMSTANCES:
            # The kubelet is waiting, and the disk may hang.
            marking = asyncio.to_thread(
                self.catalog.set_aside, plan, outcome.detail, outcome.reason
            )
            await asyncio.wait([asyncio.ensure_future(marking)], timeout=2)
        self.reporter.report(container.pod, container.name, replace(outcome, fetched=start.fetched))

    async def _plan(self, subject: ContainerInfo, start: Start, until: float) -> None:
        origin, request = subject.origin, subject.request
        plan = await self._keyed(subject, start)
        # Asked before the search too: a capture that ends during it has published its snapshot.
        rival = self.donors.captures.rival(plan)
        chosen = await asyncio.to_thread(self.catalog.choose, request, plan)
        if isinstance(chosen, Outcome) and not rival and self.fetches.can_serve(request):
            chosen = await self._from_afar(request, start, chosen, until)
        if isinstance(chosen, Snapshot):
            choice.require_time(chosen, plan.deadline - time.monotonic(), 1 - _COLD_SHARE)
            start.plan = replace(start.plan, restore=chosen.layout.path)
            # Housekeeping goes by the plans, and the wait may be long.
            atomicfile.write(start.folder.plan, start.plan)
            expected, now = choice.restore_time(chosen), time.monotonic()
            patience = max(0, min(until, plan.deadline - expected) - now)
            start.end_turn = await self.queue.turn(expected, patience)
            start.snapshot = chosen
        elif request.mode is Mode.RESTORE or chosen.reason in _EXISTS_ELSEWHERE:
            self._report_miss(origin, chosen)
        else:
            try:
                if rival:
                    raise rival
                await self._begin_capture(start, plan, chosen.reason not in _NO_STORE)
                self._report_miss(origin, replace(chosen, sequel="A snapshot will be captured."))
            except SnapshotError as failure:
                self._report_miss(origin, chosen)
                self.reporter.report(origin.pod, origin.name, failure.outcome(Event.NOT_CAPTURED))

    async def _keyed(self, subject: ContainerInfo, start: Start) -> Plan:
        """A plan that could capture. `start` keeps what is known so far, for a cold start."""
        origin, plan = subject.origin, start.plan
        if origin.attempt:
            await self.probation.restarting(origin.pod.uid, origin.name)
        edited = await asyncio.to_thread(describe.injected, subject, start.folder)
        if edited.spec is not subject.spec:
            plan = replace(describe.cold(edited, self.settings), deadline=plan.deadline)
        start.subject = edited
        # Kept at once: a checkpoint must know the GPUs even if all else is refused.
        start.plan = await asyncio.to_thread(describe.with_gpus, edited, plan)
        if start.plan.container.gpus:
            self.resident.ensure()
        plan = replace(start.plan, owner=self.pods.owner(origin, subject.pod))
        plan = await asyncio.to_thread(describe.with_key, edited, plan, self.secret)
        start.plan = replace(plan, capture=None)
        return plan

    async def _from_afar(
        self, request: Annotations, start: Start, miss: Outcome, until: float
    ) -> Snapshot | Outcome:
        try:
            brought = await self.fetches.bring(request, start.plan, until)
        except SnapshotError as failure:
            # The snapshot that the pod names is here, and why it does not fit says more.
            is_explained = request.source and miss.snapshot and failure.reason in _NO_STORE
            return miss if is_explained else failure.outcome(Event.MISS)
        if not isinstance(brought, int):
            return brought or miss
        start.fetched = brought
        return await asyncio.to_thread(self.catalog.choose, request, start.plan)

    async def _begin_capture(self, start: Start, plan: Plan, can_elect: bool) -> None:
        start.capture = await self.donors.appoint(start.folder, start.subject, plan, can_elect)
        start.plan = start.capture.plan
        await start.capture.listening.wait()

    def _report_miss(self, origin: CreateRecord, miss: Outcome) -> None:
        pointer = f"See: warmpod explain {origin.pod}" if miss.differences else ""
        sequel = f"{miss.sequel} {pointer}".strip()
        self.reporter.report(origin.pod, origin.name, replace(miss, sequel=sequel))


def _logged(error: Exception) -> SnapshotError:
    if isinstance(error, asyncio.TimeoutError):
        return SnapshotError(
            Reason.INTERRUPTED, "checking the snapshot and its files took too long"
        )
    if not isinstance(error, SnapshotError):
        log.error("planning a start failed", exc_info=error)
    return as_snapshot_error(error)
