"""Keeps score of failures, and sets snapshots aside as the policy table says."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable

from warmpod.api.events import Event, Outcome, Reason
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.lifecycle import policy
from warmpod.lifecycle.plan import CapturePlan, RestorePlan
from warmpod.lifecycle.policy import Blame
from warmpod.lifecycle.state import Report, replace

# The kubelet may be waiting, and the store's disk may hang. The write goes on after this long.
_DISK_WAIT = 2


class Scores:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # By snapshot, since it last worked: pods that fell back, and containers that crashed.
        self._fell_back: defaultdict[str, set[str]] = defaultdict(set)
        self._crashed: defaultdict[str, set[str]] = defaultdict(set)

    async def fell_back(self, plan: RestorePlan, report: Report) -> Outcome:
        """Returns the outcome with what follows from it."""
        outcome = report.outcome
        blame = policy.of(outcome.reason, report.is_timeout).restore
        if blame is Blame.NOBODY:
            self.sweep()
            return outcome
        pods = self._fell_back[plan.snapshot]
        pods.add(plan.container.pod.uid)
        if blame is Blame.IF_REPEATED and len(pods) < policy.FAILED_PODS:
            sequel = f"The snapshot stays in use until {policy.FAILED_PODS} pods fail in a row."
            return replace(outcome, sequel=sequel)
        await self._set_aside(plan, outcome.detail, outcome.reason)
        is_said = outcome.reason is Reason.SNAPSHOT_DAMAGED
        return outcome if is_said else replace(outcome, sequel="The snapshot is set aside.")

    def restored(self, plan: RestorePlan) -> None:
        self._fell_back.pop(plan.snapshot, None)

    async def stayed_healthy(self, plan: RestorePlan) -> None:
        self._crashed.pop(plan.snapshot, None)
        await _write(lambda: self._catalog.record_success(plan))

    async def failed(self, plan: RestorePlan, how: str, was_ready: bool) -> Outcome | None:
        """A container that was ready may have crashed for reasons of its own."""
        crashed = self._crashed[plan.snapshot]
        crashed.add(plan.container.id)
        if was_ready and len(crashed) < policy.CRASHES:
            return None
        await self._set_aside(plan, f"a restored pod failed: {how}", None)
        name = os.path.basename(plan.snapshot)
        detail = f"a pod restored from snapshot {name} failed: {how}"
        return Outcome(Event.SET_ASIDE, detail, Reason.REPLICA_FAILED, name)

    async def not_captured(self, plan: CapturePlan, outcome: Outcome) -> None:
        if (reason := outcome.reason) and policy.of(reason).blames_workload:
            why = f"{reason.value}: {outcome.detail}"
            await _write(lambda: self._catalog.record_failure(plan, why, reason))

    def sweep(self) -> None:
        """Remove the staging directories of workers that have died."""
        tasks.spawn("sweeping the store", asyncio.to_thread(self._catalog.store.sweep))

    async def _set_aside(self, plan: RestorePlan, why: str, reason: Reason | None) -> None:
        self._crashed.pop(plan.snapshot, None)
        self._fell_back.pop(plan.snapshot, None)
        await _write(lambda: self._catalog.set_aside(plan, why, reason))


async def _write(work: Callable[[], None]) -> None:
    writing = tasks.spawn("keeping score of a snapshot", asyncio.to_thread(work))
    await asyncio.wait([writing], timeout=_DISK_WAIT)
