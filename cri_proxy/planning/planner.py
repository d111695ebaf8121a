"""Decides how a container starts: from a snapshot, cold for a capture, or just cold."""

import asyncio
import dataclasses
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from warmpod.api import probes
from warmpod.api.annotations import Annotations, Mode
from warmpod.api.errors import SnapshotError, as_snapshot_error, quoted
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning import (
    blockers,
    choice,
    describe,
    detaching,
    head_start,
    namespace_bindings,
    node,
    waiting,
)
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.describe import ContainerInfo
from warmpod.cri_proxy.planning.inspector import Inspector
from warmpod.cri_proxy.planning.restore_queue import RestoreQueue
from warmpod.cri_proxy.planning.waiting import CaptureInProgress
from warmpod.cri_proxy.sharing.claims import Claim, Claims
from warmpod.cri_proxy.sharing.pulls import Pulled, Pulls
from warmpod.cri_proxy.upkeep.gpu_helper import GpuHelper
from warmpod.lifecycle import history, policy
from warmpod.lifecycle.plan import (
    CapturePlan,
    ColdPlan,
    Container,
    Plan,
    RestorePlan,
    SaveOrder,
    kept_for_from,
)
from warmpod.lifecycle.policy import AfterMiss
from warmpod.lifecycle.state_dir import StateDir
from warmpod.snapshot import hazards
from warmpod.snapshot.ondisk import Snapshot
from warmpod.snapshot.volumes import VolumeKind

log = logging.getLogger(__name__)

# Of the time that the kubelet allows a call: for planning, and kept back for a cold start.
_PLANNING_SHARE = 0.4
_COLD_SHARE = 0.125
# Of the time for planning: how long a start may wait for a fetch, or for its turn.
_WAITING_SHARE = 0.75
# Of a call's time: how long it may wait for another pod's capture, and when planning must then end.
_RIVAL_SHARE, _LATEST_SHARE = 0.5, 0.7
# How often a waiting pod looks at a capture on this node, and asks the shared store.
_LOCAL_POLL, _REMOTE_POLL = 0.5, 1.5
# The misses that a new snapshot mends. After any other, the store's snapshot is the new one.
_AWAITABLE = (Reason.NO_SNAPSHOT, Reason.WORKLOAD_CHANGED, Reason.HOST_DIFFERS)
# For reading a container's ConfigMaps and Secrets again.
_RECHECK_TIME = 60

replace = msgspec.structs.replace


class PlannedCapture(NamedTuple):
    plan: CapturePlan
    info: ContainerInfo
    claim: Claim


@dataclasses.dataclass
class Start:
    """The supervisor must end the turn, and the capture's claim."""

    asked: float
    # When a restore must give up, on the monotonic clock.
    deadline: float
    # None for a container that the wrapper is to leave alone.
    plan: Plan | None = None
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    capture: PlannedCapture | None = None
    end_turn: Callable[[], None] = lambda: None
    # Seconds spent waiting for another pod's capture.
    waited: float = 0
    # Why it did not resume, if it then goes on to look for a snapshot.
    notes: tuple[str, ...] = ()


@dataclasses.dataclass
class Planner:
    settings: Settings
    secret: bytes
    inspector: Inspector
    catalog: Catalog
    claims: Claims
    pulls: Pulls
    queue: RestoreQueue
    gpu_helper: GpuHelper
    kubelet: head_start.Kubelet

    async def before_start(
        self, record: CreateRecord, request: Annotations, seconds: float
    ) -> None:
        """A large snapshot takes longer to publish than one call lasts, so this one waits too."""
        if self.claims.is_idle or not request.may_restore or request.source or record.member:
            return
        is_chosen, pod = await self.inspector.pods.is_chosen(record, request)
        if is_chosen and pod:
            host = await asyncio.to_thread(node.host, (), "")
            claim = self.claims.likely_holder(
                describe.hint(record.pod, record.name, pod, request, host)
            )
            most = seconds * _RIVAL_SHARE
            if claim and (cold_start := claim.rival.cold_start or 0) > most:
                await tasks.within(min(most, cold_start - most), claim.ended)

    async def plan(self, folder: StateDir, record: CreateRecord, seconds: float) -> Start:
        """Any failure ends in a cold start, with a plan that holds what was known by then."""
        asked, limit = time.monotonic(), seconds * _PLANNING_SHARE
        start = Start(asked, asked + seconds * (1 - _COLD_SHARE))
        try:
            if info := await self.inspector.info(folder, record):
                start.plan = describe.cold(info, self.settings)
                info, plan = await asyncio.wait_for(self._described(folder, info, start), limit)
                since = asked
                is_settled = await asyncio.wait_for(
                    self._resume(folder, info, plan, start, asked + limit * _WAITING_SHARE), limit
                )
                while not is_settled:
                    end = min(since + limit, asked + seconds * _LATEST_SHARE)
                    until = since + (end - since) * _WAITING_SHARE
                    deciding = self._decide(folder, info, plan, start, until)
                    rival = await asyncio.wait_for(deciding, end - time.monotonic())
                    if not rival or not await self._wait(
                        plan, rival, start, seconds * _RIVAL_SHARE
                    ):
                        break
                    since = time.monotonic()
        except Exception as error:  # noqa: BLE001 - see above
            sequel = kept_for_from(record.save) if record.save else ""
            start.outcomes = [replace(_logged(error).outcome(Event.MISS), sequel=sequel)]
        if start.plan and record.resume_failure and not record.lineage:
            start.outcomes.append(replace(record.resume_failure, event=Event.NOT_SAVED))
        return start

    async def _resume(
        self, folder: StateDir, info: ContainerInfo, plan: CapturePlan, start: Start, until: float
    ) -> bool:
        """Fills `start` in. False if the container is to look for a snapshot."""
        record = info.record
        chosen: Snapshot | Outcome = record.resume_failure or choice.NO_SAVE
        if record.save:
            naming = replace(info.request, mode=Mode.RESTORE, source=record.save)
            chosen = await asyncio.to_thread(self._choose, naming, plan, retries=1)
            chosen = choice.for_resume(chosen, record.save, plan)
        if isinstance(chosen, Snapshot):
            start.plan = await self._restore(folder, info, plan, chosen, Pulled(), start, until, [])
            return True
        if info.request.mode is Mode.RESUME:
            start.outcomes = [chosen] if record.lineage else [choice.NO_SAVE]
            return True
        if record.lineage and chosen is not choice.NO_SAVE:
            start.notes = (f"It did not resume: {chosen.detail}. {chosen.sequel}".strip(),)
        return False

    async def for_save(
        self, folder: StateDir, record: CreateRecord, order: SaveOrder
    ) -> PlannedCapture:
        """The save has the fingerprint that the container started with. Raises SnapshotError."""
        info, plan, _ = await self._of_running(folder, record)
        plan = describe.for_save(plan, order)
        # An API server that hangs must not cost the pod its state.
        with suppress(SnapshotError):
            plan = await self.inspector.pods.with_bindings(plan, info.pod)
        return PlannedCapture(plan, info, Claim(plan, lambda _: None))

    async def on_demand(self, folder: StateDir, record: CreateRecord, name: str) -> PlannedCapture:
        """For a container that is running. Raises SnapshotError."""
        info, plan, is_current = await self._of_running(folder, record)
        if not is_current:
            detail = "a ConfigMap or Secret has changed since the container started; use a new pod"
            raise SnapshotError(Reason.RESTARTED, detail)
        plan = replace(plan, on_demand=name, accept=(*plan.accept, *hazards.OF_A_SERVING_POD))
        plan = await self.inspector.pods.with_bindings(plan, info.pod)
        if info.pod and (
            secret := namespace_bindings.changed_secret(plan, info.pod, info.variables)
        ):
            detail = (
                f"Secret {quoted(secret)} has changed since the container started; use a new pod"
            )
            raise SnapshotError(Reason.RESTARTED, detail)
        return PlannedCapture(plan, info, await self.claims.take(plan, with_lease=False))

    async def _of_running(
        self, folder: StateDir, record: CreateRecord
    ) -> tuple[ContainerInfo, CapturePlan, bool]:
        """With whether its ConfigMaps and Secrets are still those that it started with."""
        started, info = folder.read_plan(), await self.inspector.info(folder, record)
        if not (info and started.fingerprint and started.fingerprint.portable_key):
            raise SnapshotError(Reason.RESTARTED, "it got no key when it started; use a new pod")
        info = await asyncio.to_thread(describe.injected, info, folder)
        known = started.fingerprint
        now = await asyncio.to_thread(
            describe.for_capture, info, started, known.host, known.owner, self.secret
        )
        options = replace(now.capture, warmup=None, packs_memory=self.settings.memory.loader)
        plan = CapturePlan(**started.fields("fingerprint"), capture=options, on_demand="")
        return info, plan, now.fingerprint.workload == known.workload

    async def is_current(self, capture: PlannedCapture) -> bool:
        """Whether the container's ConfigMaps and Secrets are still those that it started with."""
        known = capture.plan.fingerprint
        reading = asyncio.to_thread(
            describe.for_capture, capture.info, capture.plan, known.host, known.owner, self.secret
        )
        try:
            now = await asyncio.wait_for(reading, _RECHECK_TIME)
        except asyncio.TimeoutError as error:
            raise _logged(error) from None
        was_updated = now.capture.config_versions != capture.plan.capture.config_versions
        return now.fingerprint.workload == known.workload and not was_updated

    async def _described(
        self, folder: StateDir, info: ContainerInfo, start: Start
    ) -> tuple[ContainerInfo, CapturePlan]:
        info = await asyncio.to_thread(describe.injected, info, folder)
        # Kept at once: a checkpoint must know the GPUs even if all else is refused.
        start.plan, host = await asyncio.to_thread(describe.with_gpus, info, self.settings)
        if host.gpu_models:
            self.gpu_helper.ensure()
        owner = self.inspector.pods.owner(info.record, info.pod)
        plan = await asyncio.to_thread(
            describe.for_capture, info, start.plan, host, owner, self.secret
        )
        start.plan = ColdPlan(**plan.fields("fingerprint"))
        return info, plan

    async def _decide(
        self, folder: StateDir, info: ContainerInfo, plan: CapturePlan, start: Start, until: float
    ) -> waiting.Rival | None:
        """Fills `start` in. Returns the capture whose snapshot would fit, if there is one."""
        notes = [f"It waited {format_duration(start.waited)} for another pod's capture."]
        notes, start.outcomes = [*start.notes, *(notes if start.waited else [])], []
        # Asked before the search too: a capture that ends during it has published its snapshot.
        conflict = self.claims.conflict(plan)
        chosen, pulled = await asyncio.to_thread(self._choose, info.request, plan), Pulled()
        if isinstance(chosen, Outcome) and not conflict and self.pulls.can_serve(info.request):
            chosen, pulled = await self._pull(info, plan, chosen, until)
        if isinstance(chosen, Snapshot):
            start.plan = await self._restore(
                folder, info, plan, chosen, pulled, start, until, notes
            )
            return None
        after, request, refusal = policy.of(chosen.reason).miss, info.request, None
        if request.mode is not Mode.RESTORE and after is not AfterMiss.JUST_START:
            try:
                if conflict:
                    raise conflict
                start.capture = await self._capture(info, plan, after is AfterMiss.CAPTURE)
                start.plan = start.capture.plan
            except SnapshotError as failure:
                refusal = failure
        cause = refusal or conflict
        if chosen.reason is Reason.SNAPSHOT_TOO_OLD and isinstance(cause, CaptureInProgress):
            # One pod renews it, and the others restore meanwhile.
            lenient = dataclasses.replace(info, request=replace(request, max_age=math.inf))
            return await self._decide(folder, lenient, plan, start, until)
        if isinstance(cause, CaptureInProgress) and not request.source:
            notes.append(f"Later pods will restore, because {cause.detail}.")
        start.outcomes = [choice.reported(chosen, request, start.plan or plan, notes)]
        start.outcomes += [refusal.outcome(Event.NOT_CAPTURED)] if refusal else []
        if (
            not isinstance(cause, CaptureInProgress)
            or request.mode is Mode.CAPTURE
            or request.source
        ):
            return None
        # A lease outlasts its upload.
        return None if cause.rival.is_remote and chosen.reason not in _AWAITABLE else cause.rival

    def _choose(
        self, request: Annotations, plan: CapturePlan, retries: int = 0
    ) -> Snapshot | Outcome:
        """Raises SnapshotError if the pod would otherwise be restarted again and again."""
        if sum(past.has_restarted for past in self._earlier_outcomes(plan.container)) > retries:
            raise SnapshotError(
                Reason.SNAPSHOT_UNUSABLE, "an earlier restore in this pod failed late"
            )
        return self.catalog.choose(request, plan)

    async def _restore(
        self,
        folder: StateDir,
        info: ContainerInfo,
        plan: CapturePlan,
        chosen: Snapshot,
        pulled: Pulled,
        start: Start,
        until: float,
        notes: list[str],
    ) -> RestorePlan:
        manifest = chosen.manifest
        assert manifest
        expected, pod = max(choice.restore_time(manifest), pulled.seconds_left), info.pod
        # Only the loader's part, and what follows it, can go on after the kubelet's call.
        may_detach = bool(manifest.memory.loaded) and detaching.is_possible(pod, info.record.name)
        if not may_detach:
            choice.require_time(chosen, start.deadline - time.monotonic(), 1 - _COLD_SHARE)
            until = min(until, start.deadline - expected)
        # Garbage collection goes by the state records, and the wait may be long.
        path = pulled.path or chosen.layout.path
        await asyncio.to_thread(folder.set, snapshot=path)
        start.end_turn = await self.queue.turn(expected, max(0, until - time.monotonic()))
        seconds, kept = await self._head_start(info, plan.container, manifest.cold_start_seconds)
        now, detach = time.monotonic(), None
        if pod and may_detach:
            about = plan.container, pod.has_company, manifest.size, expected, seconds
            detach = detaching.times(self.settings, *about, now, start.deadline)
        return RestorePlan(
            **plan.fields("fingerprint"),
            snapshot=path,
            incoming=pulled.staged,
            fetch_until=pulled.until,
            cold_start_seconds=manifest.cold_start_seconds,
            fetched=pulled.size,
            deadline=start.deadline,
            detach=detach,
            asked=start.asked,
            planned=now,
            head_start=seconds,
            notes=(*notes, *kept),
            is_resume=manifest.save is not None,
        )

    async def _wait(
        self, plan: CapturePlan, rival: waiting.Rival, start: Start, most: float
    ) -> bool:
        """Whether to look for the snapshot again."""
        earlier = await asyncio.to_thread(self.catalog.earlier, plan)

        def is_worth_it(now: waiting.Rival) -> bool:
            spent = time.monotonic() - start.asked
            return spent < waiting.patience(now._replace(age=now.age - spent), earlier, most)

        claim = None if rival.is_remote else self.claims.holder(plan)
        if not is_worth_it(claim.rival if claim else rival):
            return False
        if rival.is_remote:
            await asyncio.sleep(_REMOTE_POLL)
        while claim and not claim.ended.is_set() and is_worth_it(claim.rival):
            await tasks.within(_LOCAL_POLL, claim.ended)
        start.waited = time.monotonic() - start.asked
        return True

    async def _head_start(
        self, info: ContainerInfo, container: Container, cold_start: float
    ) -> tuple[float, list[str]]:
        """With a sentence for the event, if part of the delay stays."""
        seconds, why = head_start.wanted(container.schedules, cold_start)
        if not self.settings.restore.skip_initial_delays:
            seconds, why = 0, "restore.skip_initial_delays is off"
        if seconds and info.pod:
            allowed = await self.kubelet.allowed(seconds)
            why = why if allowed == seconds else "the kubelet has only just started"
            seconds = allowed
        if (left := probes.ready_delay(container.schedules) - seconds) <= 0:
            return seconds, []
        return seconds, [f"{format_duration(left)} of initialDelaySeconds remain, because {why}."]

    async def _pull(
        self, info: ContainerInfo, plan: CapturePlan, miss: Outcome, until: float
    ) -> tuple[Snapshot | Outcome, Pulled]:
        try:
            may_detach = detaching.is_possible(info.pod, info.record.name)
            pulled = await self.pulls.bring(info.request, plan, until, may_detach)
            if isinstance(pulled, Pulled) and pulled.staged:
                arriving = info.request, plan, pulled.path, pulled.staged
                return await asyncio.to_thread(self.catalog.choose_incoming, *arriving), pulled
        except SnapshotError as failure:
            # The snapshot that the pod names is here, and why it does not fit says more.
            has_no_store = policy.of(failure.reason).miss is AfterMiss.CAPTURE_WITHOUT_LEASE
            is_explained = info.request.source and miss.snapshot and has_no_store
            return miss if is_explained else failure.outcome(Event.MISS), Pulled()
        if not isinstance(pulled, Pulled):
            return pulled or miss, Pulled()
        return await asyncio.to_thread(self.catalog.choose, info.request, plan), pulled

    async def _capture(
        self, info: ContainerInfo, plan: CapturePlan, with_lease: bool
    ) -> PlannedCapture:
        self._require_clean_start(info, plan.container)
        await asyncio.to_thread(self.catalog.require_capture_due, plan)
        plan = await asyncio.to_thread(self.catalog.without_failed_loader, plan)
        # The claim comes first, so that a pod which will wait for a rival needs no API server.
        claim = await self.claims.take(plan, with_lease=with_lease)
        try:
            plan = await self.inspector.pods.with_bindings(plan, info.pod)
        except BaseException:
            claim.end(None)
            raise
        return PlannedCapture(plan, info, claim)

    def _require_clean_start(self, info: ContainerInfo, container: Container) -> None:
        if container.ready is None:
            raise SnapshotError(Reason.NO_READY_SIGNAL, blockers.NO_READY_SIGNAL)
        if not container.attempt:
            return
        shares = info.pod is not None and info.pod.has_company
        if shares or any(volume.kind is VolumeKind.EMPTY_DIR for volume in container.volumes):
            detail = "after a restart, the pod's emptyDir or its other containers may hold requests"
            raise SnapshotError(Reason.RESTARTED, detail)
        if Event.NOT_CAPTURED in (outcome.event for outcome in self._earlier_outcomes(container)):
            # The gate itself may be why it restarted, and must not do that again.
            detail = "its last run in this pod was not captured either"
            raise SnapshotError(Reason.RESTARTED, detail)

    def _earlier_outcomes(self, container: Container) -> list[Outcome]:
        entries = history.of(self.settings, container.pod) if container.attempt else ()
        return [entry.outcome for entry in entries if entry.container == container.name]


def _logged(error: Exception) -> SnapshotError:
    if isinstance(error, asyncio.TimeoutError):
        detail = "checking the snapshot and its files took too long"
        return SnapshotError(Reason.INTERRUPTED, detail)
    if not isinstance(error, SnapshotError):
        log.error("planning a start failed", exc_info=error)
    return as_snapshot_error(error)
