"""The right to capture: one container of each workload and each pod, in the whole cluster."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.cri_proxy.pushes import Pushes
from warmpod.lifecycle.plan import Fingerprint, KeyedPlan
from warmpod.transfer.client import TransferClient


class Claim(NamedTuple):
    # Call it once, with the id of the snapshot if one was made. It is then uploaded.
    end: Callable[[str | None], None]


class Claims:
    def __init__(self, pushes: Pushes) -> None:
        self._pushes = pushes
        self._held: dict[str, KeyedPlan] = {}
        self._asking: dict[str, asyncio.Future[SnapshotError | None]] = {}

    def conflict(self, plan: KeyedPlan) -> SnapshotError | None:
        for other in self._held.values():
            if other.fingerprint.workload == plan.fingerprint.workload:
                detail = f"pod {other.container.pod.name} is already being captured"
                return SnapshotError(Reason.CAPTURE_IN_PROGRESS, detail)
            if other.container.pod.sandbox == plan.container.pod.sandbox:
                detail = f"this pod's container {other.container.name} is being captured first"
                return SnapshotError(Reason.CAPTURE_IN_PROGRESS, detail)
        return None

    async def take(self, plan: KeyedPlan, *, with_lease: bool) -> Claim:
        """Raises CAPTURE_IN_PROGRESS."""
        workload, lease = plan.fingerprint.workload, None
        # A workload's pods arrive together, and the store's answer to one holds for them all.
        while (asking := self._asking.get(workload)) is not None:
            if refusal := await asyncio.shield(asking):
                raise SnapshotError(refusal.reason, refusal.detail)
        if with_lease and not self.conflict(plan):
            lease = await self._lease(plan.fingerprint)
        if conflict := self.conflict(plan):
            if lease:
                self._pushes.finish(lease, None)
            raise conflict
        self._held[plan.container.id] = plan

        def end(snapshot: str | None) -> None:
            del self._held[plan.container.id]
            self._pushes.finish(lease, snapshot)

        return Claim(end)

    async def _lease(self, fingerprint: Fingerprint) -> TransferClient | None:
        asking = self._asking[fingerprint.workload] = asyncio.Future()
        refusal = None
        try:
            return await self._pushes.lease(fingerprint)
        except SnapshotError as failure:
            refusal = failure
            raise
        finally:
            del self._asking[fingerprint.workload]
            asking.set_result(refusal)
