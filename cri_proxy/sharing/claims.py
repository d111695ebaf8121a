"""The right to capture: one container of each workload, in the whole cluster."""

import asyncio
from collections.abc import Callable

from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning.waiting import CaptureInProgress, Rival
from warmpod.cri_proxy.sharing.pushes import Pushes
from warmpod.lifecycle.plan import Fingerprint, KeyedPlan
from warmpod.transfer.client import TransferClient


class Claim:
    def __init__(self, plan: KeyedPlan, on_end: Callable[[str | None], None]) -> None:
        self.plan, self._on_end = plan, on_end
        self.ended = asyncio.Event()
        self._began = tasks.now()
        self._cold_start: float | None = None

    @property
    def rival(self) -> Rival:
        return Rival(tasks.now() - self._began, self._cold_start)

    def note_ready(self) -> None:
        self._cold_start = tasks.now() - self._began

    def end(self, snapshot: str | None) -> None:
        """Call it once, with the id of the snapshot if one was made. It is then uploaded."""
        self.ended.set()
        self._on_end(snapshot)


class Claims:
    def __init__(self, pushes: Pushes) -> None:
        self._pushes = pushes
        self._held: dict[str, Claim] = {}
        self._asking: dict[str, asyncio.Future[CaptureInProgress | None]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._held

    def holder(self, plan: KeyedPlan) -> Claim | None:
        return self._held.get(plan.fingerprint.workload)

    def likely_holder(self, hint: str) -> Claim | None:
        """Judged before the container's fingerprint is known."""
        return next((c for c in self._held.values() if c.plan.fingerprint.hint == hint), None)

    def conflict(self, plan: KeyedPlan) -> CaptureInProgress | None:
        if (other := self.holder(plan)) is None:
            return None
        detail = f"pod {other.plan.container.pod.name} is already being captured"
        return CaptureInProgress(detail, other.rival)

    async def take(self, plan: KeyedPlan, *, with_lease: bool) -> Claim:
        """Raises CaptureInProgress."""
        workload, lease = plan.fingerprint.workload, None
        # A workload's pods arrive together, and the store's answer to one holds for them all.
        while (asking := self._asking.get(workload)) is not None:
            if refusal := await asyncio.shield(asking):
                raise CaptureInProgress(refusal.detail, refusal.rival)
        if with_lease and not self.holder(plan):
            lease = await self._lease(plan.fingerprint)
        if conflict := self.conflict(plan):
            if lease:
                self._pushes.finish(lease, None)
            raise conflict

        def end(snapshot: str | None) -> None:
            del self._held[workload]
            self._pushes.finish(lease, snapshot)

        self._held[workload] = Claim(plan, end)
        return self._held[workload]

    async def _lease(self, fingerprint: Fingerprint) -> TransferClient | None:
        asking = self._asking[fingerprint.workload] = asyncio.Future()
        refusal = None
        try:
            return await self._pushes.lease(fingerprint)
        except CaptureInProgress as failure:
            refusal = failure
            raise
        finally:
            del self._asking[fingerprint.workload]
            asking.set_result(refusal)
