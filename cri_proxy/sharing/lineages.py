"""The proxy's calls on a lineage's ledger, and the wait of a successor for its save."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.lifecycle import history, succession
from warmpod.lifecycle.succession import LedgerEntry, Stage
from warmpod.store.local import Store
from warmpod.transfer.client import Operation, TransferClient, TransferRequest

_POLL = 0.25
# Seconds: that one call on a ledger may take, and that a pod puts up with a store that is down.
CALL_LIMIT, _OUTAGE = 15, 60
# Of the kubelet's time for a call: how long a successor waits in it.
_WAITING_SHARE = 0.7
_FORGET_AFTER = 3600
REPLACED = "another pod has taken its place"


@dataclass
class _SuccessorWait:
    """That of one pod, over several of the kubelet's calls."""

    since: float
    # The first and the latest of the store's failures in a row.
    first_failure: float = -math.inf
    last_failure: float = -math.inf

    def note_failure(self) -> float:
        """Returns for how long the store has been down."""
        now = tasks.now()
        if now - self.last_failure > _OUTAGE:
            self.first_failure = now
        self.last_failure = now
        return now - self.first_failure


class NotYet(Exception):
    """The save is on its way, and the kubelet must ask again."""


def entry_of(settings: Settings, record: CreateRecord, holder: str, save: str) -> LedgerEntry:
    """That of a running container. `save` is its latest, which only save-every lets it keep."""
    assert record.lineage
    now, every = time.time(), record.lineage.save_every
    return LedgerEntry(
        time=now,
        holder=holder,
        pod=record.pod.uid,
        pod_created=record.lineage.pod_created,
        stage=Stage.RUNNING,
        save=save if every else "",
        until=now + settings.store.lease if every else 0,
        notice=record.lineage.notice,
    )


async def discard(settings: Settings, namespace: str, save: str) -> None:
    """If this fails, the save goes when it expires."""
    if save:
        with TransferClient(settings) as client, suppress(SnapshotError):
            await client.run(TransferRequest(Operation.DISCARD, None, save, namespace))


class Successors:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._store = settings, Store(settings.store_dir)
        self._fetches: tasks.Once[None] = tasks.Once()
        self._waits: dict[str, _SuccessorWait] = {}

    def wait_for(self, record: CreateRecord, cause: str) -> None:
        """Raises NotYet, unless the pod has waited for as long as it may."""
        if tasks.now() - self._wait_of(record).since < self._settings.resume.wait:
            raise NotYet(cause)

    async def create(
        self, record: CreateRecord, seconds: float, make: Callable[[], Awaitable[str]]
    ) -> CreateRecord:
        """Wait for the save and fetch it, have `make` create the container, and claim the save.

        A claim is final, so it comes last. Raises NotYet, but not once `make` has been called.
        """
        wait, until = self._wait_of(record), tasks.now() + seconds * _WAITING_SHARE
        container_id = ""
        with TransferClient(self._settings) as client:
            while True:
                try:
                    latest, save = await self._await_save(client, record, wait.since, until)
                    container_id = container_id or await make()
                    entry = entry_of(self._settings, record, container_id, save)
                    if await self._claim(client, record, entry, latest):
                        record = replace(record, has_claimed=True, save=save)
                        break
                except SnapshotError as failure:
                    is_down = failure.reason in (Reason.STORE_UNAVAILABLE, Reason.INTERRUPTED)
                    is_hopeful = is_down and wait.note_failure() < _OUTAGE
                    if is_hopeful and tasks.now() > until and not container_id:
                        self.wait_for(record, failure.detail)
                    if not is_hopeful or tasks.now() > until:
                        record = replace(record, resume_failure=failure.outcome(Event.MISS))
                        break
                    await asyncio.sleep(4 * _POLL)
                except NotYet:
                    if not container_id:
                        raise
                    break
        self._waits.pop(record.pod.uid, None)
        return record

    def _wait_of(self, record: CreateRecord) -> _SuccessorWait:
        # A pod that is deleted while it waits is never asked for again.
        oldest = tasks.now() - self._settings.resume.wait - _FORGET_AFTER
        self._waits = {key: wait for key, wait in self._waits.items() if wait.since > oldest}
        return self._waits.setdefault(record.pod.uid, _SuccessorWait(tasks.now()))

    async def _await_save(
        self, client: TransferClient, record: CreateRecord, since: float, until: float
    ) -> tuple[LedgerEntry | None, str]:
        assert record.lineage
        pod, limit = record.pod, since + self._settings.resume.wait
        while True:
            reading = TransferRequest(Operation.READ_LEDGER, lineage=record.lineage.digest)
            latest = (await client.ask(reading, CALL_LIMIT)).entry
            if succession.is_outlived(latest, record.lineage.pod_created):
                raise SnapshotError(Reason.NO_SUCCESSOR, REPLACED)
            waits = succession.is_worth_waiting(latest, pod.uid, time.time(), tasks.now() - since)
            if not waits or tasks.now() > limit:
                break
            if tasks.now() > until:
                raise NotYet("the pod that it replaces is being saved")
            await asyncio.sleep(_POLL)
        has_run_here = bool(record.attempt and history.of(self._settings, pod))
        save = succession.inheritance(latest, pod.uid, time.time(), has_run_here)
        if save and self._settings.store.shared:
            try:
                fetching = self._fetches.run(save, lambda: self._fetch(record, save))
                await asyncio.wait_for(fetching, min(until, limit) - tasks.now())
            except asyncio.TimeoutError:
                if until < limit:
                    raise NotYet(f"save {save} is being fetched") from None
                detail = f"save {save} had not arrived after {format_duration(limit - since)}"
                raise SnapshotError(Reason.FETCH_TOO_SLOW, detail) from None
        return latest, save

    async def _fetch(self, record: CreateRecord, save: str) -> None:
        """One that has been removed from the store is a miss, which the planner reports."""
        names = record.pod.namespace, record.name
        with TransferClient(self._settings) as client:
            finding = TransferRequest(Operation.FIND, None, save, *names)
            found = await client.ask(finding, CALL_LIMIT)
            if found.offer:
                await client.run(TransferRequest(Operation.FETCH))
            elif copy := await asyncio.to_thread(self._store.with_id, *names, save):
                await asyncio.to_thread(self._store.remove, copy)

    async def _claim(
        self,
        client: TransferClient,
        record: CreateRecord,
        entry: LedgerEntry,
        latest: LedgerEntry | None,
    ) -> bool:
        """The same entry is sent again after an error, because the first may have been written."""
        assert record.lineage
        entry = replace(entry, number=latest.number + 1 if latest else 1)
        request = TransferRequest(Operation.APPEND, lineage=record.lineage.digest, entry=entry)
        try:
            return (await client.ask(request, CALL_LIMIT)).is_written
        except SnapshotError:
            return (await client.ask(request, CALL_LIMIT)).is_written
