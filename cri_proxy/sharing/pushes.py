"""Takes the cluster's lease on a capture, and uploads this node's snapshots to the shared store."""

import asyncio
import logging
import os
import time
from contextlib import ExitStack, nullcontext, suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning.waiting import CaptureInProgress, Rival
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.lifecycle import policy
from warmpod.lifecycle.plan import Fingerprint
from warmpod.store import outbox
from warmpod.transfer import refs
from warmpod.transfer.client import Operation, TransferClient, TransferRequest

log = logging.getLogger(__name__)

_FIRST_RETRY, _LAST_RETRY = 5, 600
_MAX_SENDS = 2


class Pushes:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings, self._reporter = settings, reporter
        self._sends = asyncio.Semaphore(_MAX_SENDS)

    async def lease(self, fingerprint: Fingerprint) -> TransferClient | None:
        """Raises CaptureInProgress. Without a working store, this node captures for itself."""
        if not self._settings.store.shared:
            return None
        ref = refs.latest(fingerprint.portable_key, fingerprint.owner.uid, fingerprint.host)
        with ExitStack() as stack:
            holder = stack.enter_context(TransferClient(self._settings))
            try:
                reply = await holder.ask(TransferRequest(Operation.CLAIM, ref))
            except SnapshotError as failure:
                log.warning("capturing without a lease: %s", failure.detail)
                return None
            if reply.holder is not None:
                age = max(0, time.time() - reply.since) if reply.since else 0
                detail = f"node {reply.holder} is capturing it for the cluster"
                raise CaptureInProgress(detail, Rival(age, is_remote=True))
            stack.pop_all()
        return holder

    def finish(self, lease: TransferClient | None, snapshot: str | None) -> None:
        """Upload the snapshot, if there is one, and end the lease."""
        if self._settings.store.shared:
            tasks.spawn("sharing a snapshot", self._finish(lease, snapshot))

    async def resume(self) -> None:
        """Send what the last proxy could not."""
        if self._settings.store.shared:
            for entry in await asyncio.to_thread(outbox.entries, self._settings):
                tasks.spawn("sharing a snapshot", self._persist(entry, 0))

    async def _finish(self, lease: TransferClient | None, snapshot: str | None) -> None:
        """After an upload the lease is left to run out: others may have looked just before it."""
        with lease or nullcontext():
            if not (snapshot and await self._share(snapshot)) and lease:
                with suppress(SnapshotError):
                    await lease.ask(TransferRequest(Operation.RELEASE))

    async def _share(self, snapshot: str) -> bool:
        waiting = await asyncio.to_thread(outbox.entries, self._settings)
        entry = next((entry for entry in waiting if entry.id == snapshot), None)
        if entry is None:
            return False
        if (failure := await self._send(entry)) is None:
            return True
        self._reporter.report(
            entry.pod, entry.container, failure.outcome(Event.NOT_SHARED, entry.id)
        )
        if policy.of(failure.reason).retries_push:
            tasks.spawn("sharing a snapshot", self._persist(entry, _FIRST_RETRY))
        return False

    async def _persist(self, entry: outbox.OutboxEntry, wait: float) -> None:
        await asyncio.sleep(wait)
        for pause in tasks.backoff(_FIRST_RETRY, _LAST_RETRY):
            if (failure := await self._send(entry)) is None:
                return
            log.warning("snapshot %s was not sent: %s", entry.id, failure.detail)
            if not policy.of(failure.reason).retries_push:
                return
            await asyncio.sleep(pause)

    async def _send(self, entry: outbox.OutboxEntry) -> SnapshotError | None:
        order = TransferRequest(
            Operation.SEND, None, "", entry.pod.namespace, entry.container, entry.path
        )
        try:
            async with self._sends:
                if not await asyncio.to_thread(os.path.exists, entry.path):
                    raise SnapshotError(Reason.NO_SNAPSHOT, f"snapshot {entry.id} has been removed")
                with TransferClient(self._settings) as client:
                    await client.run(order)
        except SnapshotError as failure:
            if not policy.of(failure.reason).retries_push:
                await asyncio.to_thread(outbox.remove, self._settings, entry)
            return failure
        await asyncio.to_thread(outbox.remove, self._settings, entry)
        detail = f"Sent snapshot {entry.id} to the shared store"
        self._reporter.report(
            entry.pod, entry.container, Outcome(Event.SHARED, detail, None, entry.id)
        )
        return None
