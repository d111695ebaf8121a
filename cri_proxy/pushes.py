"""Elects the cluster's one donor, and sends what this node captures to the shared store."""

import asyncio
import logging
import os
from contextlib import ExitStack, suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.lifecycle.plan import Plan
from warmpod.store import outbox
from warmpod.transfer import refs
from warmpod.transfer.client import Operation, TransferClient, TransferRequest

log = logging.getLogger(__name__)

# A lease is given back if no capture has begun under it by then.
_UNUSED_AFTER = 10
_FIRST_RETRY, _LAST_RETRY = 5, 600
_MAX_SENDS = 2
_WORTH_RETRYING = (
    Reason.DISK_FULL,
    Reason.STORE_UNAVAILABLE,
    Reason.NODE_NOT_SET_UP,
    Reason.INTERRUPTED,
)

Ending = asyncio.Future[Outcome | None]
# Whoever begins the capture puts its ending in here.
Term = asyncio.Future[Ending]


class Pushes:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings, self._reporter = settings, reporter
        self._elections: tasks.Once[Term | None] = tasks.Once()
        self._sends = asyncio.Semaphore(_MAX_SENDS)

    async def elect(self, plan: Plan) -> Term | None:
        """Raises CAPTURE_IN_PROGRESS. Without a working store, this node captures for itself."""
        if not self._settings.store.shared:
            return None
        assert plan.host
        order = TransferRequest(
            Operation.CLAIM, refs.latest(plan.portable_key, plan.owner.uid, plan.host)
        )
        return await self._elections.run(order, lambda: self._claim(order))

    def follow(self, ending: Ending, term: Term | None) -> None:
        if term and not term.done():
            term.set_result(ending)
        elif self._settings.store.shared:
            tasks.spawn("sharing a snapshot", self._share(ending))

    async def resume(self) -> None:
        """Send what the last proxy could not."""
        if self._settings.store.shared:
            for entry in await asyncio.to_thread(outbox.entries, self._settings):
                tasks.spawn("sharing a snapshot", self._persist(entry, 0))

    async def _claim(self, order: TransferRequest) -> Term | None:
        with ExitStack() as stack:
            errand = stack.enter_context(TransferClient(self._settings))
            try:
                await errand.ask(order)
            except SnapshotError as failure:
                if failure.reason is Reason.CAPTURE_IN_PROGRESS:
                    raise
                log.warning("capturing without a lease: %s", failure.detail)
                return None
            term: Term = asyncio.Future()
            stack.pop_all()
        tasks.spawn("holding a lease", self._hold(errand, term))
        return term

    async def _hold(self, errand: TransferClient, term: Term) -> None:
        """After a success it is left to run out: others may have looked just before the send."""
        with errand:
            await asyncio.wait([term], timeout=_UNUSED_AFTER)
            if term.cancel() or not await self._share(term.result()):
                with suppress(SnapshotError):
                    await errand.ask(TransferRequest(Operation.RELEASE))

    async def _share(self, ending: Ending) -> bool:
        outcome = await ending
        waiting = await asyncio.to_thread(outbox.entries, self._settings)
        entry = next((e for e in waiting if outcome and e.id == outcome.snapshot), None)
        if entry is None:
            return False
        if (failure := await self._send(entry)) is None:
            return True
        self._reporter.report(
            entry.pod, entry.container, failure.outcome(Event.NOT_SHARED, entry.id)
        )
        if failure.reason in _WORTH_RETRYING:
            tasks.spawn("sharing a snapshot", self._persist(entry, _FIRST_RETRY))
        return False

    async def _persist(self, entry: outbox.OutboxEntry, wait: float) -> None:
        while True:
            await asyncio.sleep(wait)
            if (failure := await self._send(entry)) is None:
                return
            log.warning("snapshot %s was not sent: %s", entry.id, failure.detail)
            if failure.reason not in _WORTH_RETRYING:
                return
            wait = min(max(2 * wait, _FIRST_RETRY), _LAST_RETRY)

    async def _send(self, entry: outbox.OutboxEntry) -> SnapshotError | None:
        order = TransferRequest(
            Operation.SEND, None, "", entry.pod.namespace, entry.container, entry.path
        )
        try:
            async with self._sends:
                if not await asyncio.to_thread(os.path.exists, entry.path):
                    raise SnapshotError(Reason.NO_SNAPSHOT, f"snapshot {entry.id} has been removed")
                with TransferClient(self._settings) as errand:
                    await errand.run(order)
        except SnapshotError as failure:
            if failure.reason not in _WORTH_RETRYING:
                await asyncio.to_thread(outbox.remove, self._settings, entry)
            return failure
        await asyncio.to_thread(outbox.remove, self._settings, entry)
        detail = f"Sent snapshot {entry.id} to the shared store"
        self._reporter.report(
            entry.pod, entry.container, Outcome(Event.SHARED, detail, None, entry.id)
        )
        return None
