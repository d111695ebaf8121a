"""Puts the outcome of each start on its pod as a condition, and counts it for its workload."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from warmpod.api import annotations, probes
from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.probes import Schedule
from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.clients.kube import Kube
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.cri_proxy.status.conditions import Conditions
from warmpod.cri_proxy.status.counters import COUNTERS
from warmpod.kube.api import Json, seconds_of
from warmpod.lifecycle import history
from warmpod.lifecycle.plan import Pod
from warmpod.linux import atomicfile
from warmpod.store import usage

log = logging.getLogger(__name__)
replace = msgspec.structs.replace

EVENTS = (Event.RESTORED, Event.MISS, Event.FALLBACK)
# These say nothing of whether the workload can be captured.
_PASSING = (Reason.CAPTURE_IN_PROGRESS, Reason.INTERRUPTED)
# The pod is read after this many seconds, or after this share of the wait so far.
_POLL, _POLL_SHARE, _LONGEST_START = 1, 0.2, 7200
_MAX_FAILURES = 5


class Starts:
    def __init__(self, settings: Settings, kube: Kube, conditions: Conditions) -> None:
        self._settings, self._kube, self._conditions = settings, kube, conditions
        self._unsaved, self.changed = asyncio.Event(), asyncio.Event()

    async def note(self, pod: Pod, name: str, outcome: Outcome, began: float | None) -> None:
        """`began` is when the container was created, or None if the start is counted already."""
        if began and outcome.event is Event.RESTORED and outcome.snapshot:
            counts = COUNTERS.usage.restores
            counts[outcome.snapshot] = counts.get(outcome.snapshot, 0) + 1
            self.touch()
        if not self._kube.is_configured:
            return
        try:
            found = await tasks.retrying(lambda: self._kube.pod(pod), pauses=(1, 2, 4))
        except SnapshotError as error:
            log.info("%s: no condition was set: %s", printable(str(pod)), error.detail)
            return
        if began:
            tasks.spawn("timing a start", self._count(pod, name, outcome, began, found))
        self._set_condition(pod, found)

    async def note_not_captured(self, pod: Pod, name: str, outcome: Outcome, is_new: bool) -> None:
        """That a workload has no snapshot says less than why it gets none."""
        start = latest_starts(history.of(self._settings, pod)).get(name)
        if not (start and start.refusal == outcome and self._kube.is_configured):
            return
        with suppress(SnapshotError):
            found = await self._kube.pod(pod)
            if is_new and start.outcome.reason and start.reason:
                key = pod.namespace, printable(PodSpec(found).controller, 300) or usage.BARE, name
                before = COUNTERS.usage.of(*key)
                moved = _added(_added(before.misses, start.outcome.reason, -1), start.reason, 1)
                COUNTERS.usage.put(pod.namespace, replace(before, misses=moved))
                self.touch()
            self._set_condition(pod, found)

    def touch(self) -> None:
        self._unsaved.set()
        self.changed.set()

    async def keep_saved(self) -> None:
        while await self._unsaved.wait():
            self._unsaved.clear()
            with failing_open("saving the workloads' figures"):
                data = msgspec.json.encode(COUNTERS.usage)
                await asyncio.to_thread(atomicfile.write_bytes, usage.path(self._settings), data)

    def _set_condition(self, pod: Pod, found: Json) -> None:
        if wanted := condition(history.of(self._settings, pod), _chosen(found)):
            self._conditions.set(pod, wanted)

    async def _count(
        self, pod: Pod, name: str, outcome: Outcome, began: float, found: Json
    ) -> None:
        spec, is_restored = PodSpec(found), outcome.event is Event.RESTORED
        key = pod.namespace, printable(spec.controller, 300) or usage.BARE, name
        before = COUNTERS.usage.of(*key)
        after = replace(before, latest=int(time.time()), labels=spec.labels)
        if is_restored:
            after = replace(after, restored=before.restored + 1)
        elif outcome.reason:
            after = replace(after, misses=_added(before.misses, outcome.reason, 1))
        COUNTERS.usage.put(pod.namespace, after)
        self.touch()
        if outcome.has_restarted:
            return
        seconds = await self._time_to_ready(pod, began)
        if is_restored and not outcome.is_resume:
            COUNTERS.totals.saved_seconds += _correction(outcome, spec.schedules(name), seconds)
            COUNTERS.save(self._settings)
        if seconds:
            now, field = COUNTERS.usage.of(*key), f"{'restored' if is_restored else 'cold'}_seconds"
            samples = (*getattr(now, field), round(seconds, 1))[-usage.MAX_SAMPLES :]
            COUNTERS.usage.put(pod.namespace, replace(now, **{field: samples}))
            self.touch()

    async def _time_to_ready(self, pod: Pod, began: float) -> float | None:
        failures = 0
        while (waited := time.time() - began) < _LONGEST_START and failures < _MAX_FAILURES:
            await asyncio.sleep(max(_POLL, waited * _POLL_SHARE))
            failures += 1
            with suppress(SnapshotError):
                status, failures = (await self._kube.pod(pod))["status"], 0
                if status.get("phase") in ("Succeeded", "Failed"):
                    break
                for found in status.get("conditions", []):
                    if (found["type"], found["status"]) == ("ContainersReady", "True"):
                        # The kubelet, whose clock is this node's, cuts off the second's fraction.
                        moment = seconds_of(found["lastTransitionTime"])
                        if (end := min(moment + 1, time.time())) > began:
                            return (max(moment, began) + end) / 2 - began
        return None


def cold_ready(schedules: tuple[Schedule, ...], cold_start: float) -> float:
    """When the kubelet's probes would have found a cold container ready."""
    periods = {schedule.field: schedule.period for schedule in schedules}
    period = periods.get("startupProbe") or periods.get("readinessProbe")
    seconds = max(cold_start, probes.ready_delay(schedules))
    return math.ceil(seconds / period) * period if period else seconds


def _correction(restored: Outcome, schedules: tuple[Schedule, ...], took: float | None) -> float:
    """To the time saved that was counted at the restore. `took` is None if it never got Ready."""
    counted = restored.cold_start_seconds - sum(restored.phases.values())
    saved = cold_ready(schedules, restored.cold_start_seconds) - took if took else 0
    # Another container may keep the pod waiting, and it would do so in a cold pod too.
    return max(saved, min(0, counted)) - counted


def _added(misses: dict[str, int], reason: Reason, change: int) -> dict[str, int]:
    changed = misses | {reason.value: misses.get(reason.value, 0) + change}
    return {name: count for name, count in changed.items() if count}


class LatestStart(NamedTuple):
    outcome: Outcome
    # Why a container that started cold was not captured either.
    refusal: Outcome | None = None

    @property
    def reason(self) -> Reason | None:
        return (self.refusal.cause or self.refusal.reason) if self.refusal else self.outcome.reason

    def message(self) -> str:
        return (self.refusal or self.outcome).message()


def latest_starts(entries: tuple[history.HistoryEntry, ...]) -> dict[str, LatestStart]:
    starts: dict[str, LatestStart] = {}
    previous: dict[str, Event] = {}
    for entry in entries:
        name, outcome = entry.container, entry.outcome
        # Any later one is that of a capture on demand.
        follows_miss = outcome.event is Event.NOT_CAPTURED and previous.get(name) is Event.MISS
        if outcome.event in EVENTS:
            starts[name] = LatestStart(outcome)
        elif follows_miss and outcome.reason not in _PASSING:
            starts[name] = starts[name]._replace(refusal=outcome)
        previous[name] = outcome.event
    return starts


def condition(entries: tuple[history.HistoryEntry, ...], chosen: list[str]) -> Json | None:
    """By the latest start of each container. None while that is true of only some of them."""
    latest = latest_starts(entries)
    cold = [start for start in latest.values() if start.outcome.event is not Event.RESTORED]
    if not latest or not (cold or latest.keys() >= set(chosen)):
        return None
    texts = (f"{name}: " * (len(latest) > 1) + start.message() for name, start in latest.items())
    is_resume = any(start.outcome.is_resume for start in latest.values())
    success = "Resumed" if is_resume else "Restored"
    return {
        "type": annotations.CONDITION,
        "status": str(not cold),
        "reason": cold[0].reason.value if cold and cold[0].reason else success,
        "message": " ".join(texts),
    }


def _chosen(pod: Json) -> list[str]:
    with suppress(SnapshotError):
        if request := annotations.parse(pod["metadata"].get("annotations", {})):
            return PodSpec(pod).chosen(request)
    return []
