"""Saves a container that has warmpod.io/resume, and keeps its lineage's ledger up to date."""

import asyncio
import functools
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress

import tenacity
from msgspec.structs import replace

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.units import format_duration, format_size
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning import lineage
from warmpod.cri_proxy.sharing import lineages
from warmpod.cri_proxy.supervision.captures import Captures
from warmpod.cri_proxy.supervision.context import LONGEST_PAUSE, POLL, Context
from warmpod.kube import facts
from warmpod.kube.api import Json
from warmpod.lifecycle.plan import Plan, RestorePlan, SaveOrder
from warmpod.lifecycle.state import ContainerState, Phase
from warmpod.lifecycle.succession import Stage
from warmpod.linux import processes
from warmpod.transfer.client import Operation, TransferClient, TransferRequest

log = logging.getLogger(__name__)

# What a failed save leaves of the grace period for SIGTERM: this share, or the kubelet's own least.
_KEPT_SHARE, LEAST_GRACE = 0.1, 2
# Seconds: for which the last entry of a ledger is tried, and that a successor allows for it.
_LAST_ENTRY, _SLACK = 300, 10
_TRIES = 4


def resumed_save(plan: Plan, state: ContainerState) -> str:
    """The id of the save that the container goes on from, if any."""
    if isinstance(plan, RestorePlan) and plan.is_resume and state.restored_at:
        return os.path.basename(plan.snapshot)
    return ""


class SaveKeeper:
    def __init__(
        self,
        context: Context,
        captures: Captures,
        plan: Plan,
        awake: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        assert context.record.lineage
        self._context, self._captures, self._awake = context, captures, awake
        self._plan, self._settings, self._lineage = plan, plan.settings, context.record.lineage
        self._writing = asyncio.Lock()
        self._periodic: asyncio.Task[None] | None = None
        self._final: asyncio.Task[None] | None = None
        self._has_announced = self._has_ended = False

    async def keep(self) -> None:
        """From the end of the start until the ledger says that the container has ended."""
        context, state = self._context, self._context.folder.read_state()
        resumed = resumed_save(self._plan, state)
        if not self._lineage.save_every:
            self._discard(resumed)
        elif resumed and not state.last_save:
            await self._note(last_save=resumed)
        if await context.init() and not context.exited.is_set():
            context.watch(self._hold_place())
            if self._lineage.save_every:
                self._periodic = context.watch(self._save_periodically())
        await context.exited.wait()
        if self._final:
            await self._final
        await self._end()

    async def before_stop(self, grace: float | None) -> bool:
        """Save the container, if its pod must go. True if it has been saved, and so has exited.

        Without `grace`, the pod's own applies.
        """
        if self._final is None:
            self._final = self._context.operate(self._save_finally(grace))
        await asyncio.wait([self._final], timeout=None if grace is None else grace + _SLACK)
        # The stop is now passed on. If the kubelet repeats it, the program is shutting down.
        await self._note(is_stopping=True)
        return bool(self._context.folder.read_state().final_save)

    async def _save_finally(self, grace: float | None) -> None:
        context, began = self._context, tasks.now()
        if context.exited.is_set() or context.folder.read_state().is_stopping:
            return
        try:
            pod = await self._disrupted_pod()
            if pod is None:
                return
            await self._note(is_disrupted=True)
            grace = _grace_of(pod) if grace is None else grace
            await self._require_successor()
            deadline = began + grace - max(LEAST_GRACE, _KEPT_SHARE * grace)
            if self._periodic:
                self._periodic.cancel()
            await self._captures.cancel(deadline)
            until = time.time() + began + grace - tasks.now() + _SLACK
            outcome = await self._save_announced(SaveOrder(deadline=deadline, grace=grace), until)
        except Exception as error:  # noqa: BLE001 - the pod stops as usual, and the cause is reported
            outcome = as_snapshot_error(error).outcome(Event.NOT_SAVED)
        if context.folder.read_state().final_save and not await self._end():
            detail = "the save was made, but could not be handed to the next pod"
            outcome = Outcome(Event.NOT_SAVED, detail, Reason.STORE_UNAVAILABLE, outcome.snapshot)
        await asyncio.wait([self._report(outcome)], timeout=LEAST_GRACE)

    async def _save_announced(self, order: SaveOrder, until: float) -> Outcome:
        """The successor must hear of the save early, and the dump need not wait for that."""
        assert order.deadline
        announce = functools.partial(self._insist, Stage.SAVING, order.deadline, until)

        async def announce_or_give_up() -> None:
            try:
                await announce()
            except SnapshotError as failure:
                if capture := self._captures.current:
                    capture.refusal = failure
                    capture.cancel()

        async def confirm() -> None:
            """The container is ended next, which is in vain if its successor has not waited."""
            await asyncio.shield(announcing)
            await announce()

        announcing = asyncio.ensure_future(announce_or_give_up())
        try:
            return await self._save(order, confirm)
        finally:
            announcing.cancel()

    async def _disrupted_pod(self) -> Json | None:
        """None if the container is stopped for a failed probe. Empty if the pod cannot be read."""
        kube, pod = self._context.services.kube, self._context.record.pod
        can_fail = any(each.can_kill for each in self._plan.container.schedules)
        try:
            found = await kube.pod_if_present(pod)
            is_plain = lineage.is_disrupted(found, None, can_fail)
            if is_plain or lineage.is_disrupted(found, await kube.node(), can_fail):
                return found or {}
        except SnapshotError:
            if can_fail:
                raise
            return {}
        return None

    async def _require_successor(self) -> None:
        kube, wanted = self._context.services.kube, self._lineage
        namespace = self._context.record.pod.namespace

        def is_gone() -> bool:
            is_orphan = facts.is_deleted(kube.api.get, wanted.owner_path, wanted.owner_uid)
            return is_orphan or facts.living_namespace(kube.api, namespace) is None

        has_none = False
        # In doubt, it is saved.
        with suppress(SnapshotError):
            has_none = await kube.read("its owner", is_gone)
        if has_none:
            raise SnapshotError(Reason.NO_SUCCESSOR, "its owner or its namespace has been deleted")

    async def _save_periodically(self) -> None:
        context, outdated = self._context, []
        while True:
            await asyncio.sleep(self._lineage.save_every)
            # A container that sleeps has not changed, and is not woken for this.
            if context.phase() is not Phase.RUNNING:
                continue
            try:
                outcome = await self._save(SaveOrder(period=self._lineage.save_every))
                outdated.append(context.folder.read_state().last_save)
                await self._note(last_save=outcome.snapshot)
                await self._write(Stage.RUNNING)
                while outdated:
                    self._discard(outdated.pop())
            except Exception as error:  # noqa: BLE001 - the next save may work, and this is reported
                outcome = as_snapshot_error(error).outcome(Event.NOT_SAVED)
            self._report(outcome)

    async def _save(
        self, order: SaveOrder, confirm: Callable[[], Awaitable[None]] | None = None
    ) -> Outcome:
        """Returns once the save is where a successor can find it. Raises SnapshotError."""
        began, earlier = tasks.now(), self._context.folder.read_state().last_save
        namespace, sent = self._context.record.pod.namespace, 0
        begun, made = [], ""

        async def upload(staged: str) -> None:
            nonlocal sent
            begun.append(os.path.basename(staged))
            if self._settings.store.shared:
                with TransferClient(self._settings) as client:
                    request = TransferRequest(Operation.SAVE, None, earlier, namespace, path=staged)
                    sent = (await client.run(request)).sent
            if confirm:
                await confirm()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(_TRIES),
            reraise=True,
        )
        try:
            async with self._awake():
                made = await retrying(self._captures.save, replace(order, earlier=earlier), upload)
        finally:
            for failed in set(begun) - {made, self._context.folder.read_state().final_save}:
                self._discard(failed)
        detail = f"Saved as {made} in {format_duration(tasks.now() - began)}"
        sequel = f"{format_size(sent)} was uploaded." if sent else "It is on this node alone."
        if order.is_final:
            sequel += " The container was ended, and the pod that takes its place will go on."
        return Outcome(Event.SAVED, detail, snapshot=made, sequel=sequel)

    async def _hold_place(self) -> None:
        """Without periodic saves, an entry only has to outlive the sweep of old ones."""
        context, settings = self._context, self._settings
        period = (settings.store.lease if self._lineage.save_every else settings.resume.keep) / 3
        if self._has_claimed and not self._lineage.save_every:
            await asyncio.sleep(period)
        with suppress(SnapshotError):
            while True:
                await self._insist(Stage.RUNNING, math.inf)
                await asyncio.sleep(period)
        if self._periodic:
            self._periodic.cancel()
        detail = lineages.REPLACED
        if context.folder.read_state().last_save and (init := await context.init()):
            processes.kill_all(processes.tree(init))
            detail += ", and may go on from its last save, so it was killed"
        self._report(Outcome(Event.NOT_SAVED, detail, Reason.NO_SUCCESSOR, is_unwanted=True))

    async def _end(self) -> bool:
        if self._has_claimed and not self._has_ended:
            state = self._context.folder.read_state()
            save = await self._bequest(state)
            try:
                await self._insist(Stage.ENDED, tasks.now() + _LAST_ENTRY, save=save)
            except SnapshotError as failure:
                log.warning("%s: %s", self._context.folder.container_id[:12], failure.detail)
                return False
            self._has_ended = True
            if state.last_save != save:
                self._discard(state.last_save)
        return self._has_ended

    async def _bequest(self, state: ContainerState) -> str:
        """The save for the next container. After a crash or a completion, that starts afresh."""
        context = self._context
        if state.is_disrupted:
            return state.final_save or state.last_save
        if not isinstance(self._plan, RestorePlan):
            return ""
        has_started = await context.services.containerd.has_started(context.folder.container_id)
        if has_started and (state.restored_at or not state.has_detached):
            return ""
        # Its resume broke off, and no cold start took its place.
        return context.record.save if self._lineage.save_every or not state.has_continued else ""

    async def _insist(
        self, stage: Stage, deadline: float, until: float = 0, save: str = ""
    ) -> None:
        """Raises SnapshotError once it has been replaced, or the deadline has passed."""
        for pause in tasks.backoff(POLL, LONGEST_PAUSE):
            try:
                await self._write(stage, until, save)
                return
            except SnapshotError as failure:
                if failure.reason is Reason.NO_SUCCESSOR or tasks.now() > deadline:
                    raise
            await asyncio.sleep(pause)

    async def _write(self, stage: Stage, until: float = 0, save: str = "") -> None:
        """`save` is for the last entry. Raises SnapshotError."""
        context = self._context
        async with self._writing:
            state = context.folder.read_state()
            if stage is Stage.RUNNING and self._has_announced:
                return
            holder = context.folder.container_id
            entry = lineages.entry_of(self._settings, context.record, holder, state.last_save)
            entry = replace(entry, stage=stage, until=until or entry.until)
            if stage is Stage.ENDED:
                entry = replace(entry, save=save, until=0)
            with TransferClient(self._settings) as client:
                operation = Operation.RENEW if self._has_claimed else Operation.TAKE_OVER
                request = TransferRequest(operation, lineage=self._lineage.digest, entry=entry)
                if not (await client.ask(request, lineages.CALL_LIMIT)).is_written:
                    raise SnapshotError(Reason.NO_SUCCESSOR, lineages.REPLACED)
            self._has_announced |= stage is not Stage.RUNNING
            if operation is Operation.TAKE_OVER:
                await self._note(has_claimed=True)

    @property
    def _has_claimed(self) -> bool:
        return self._context.record.has_claimed or self._context.folder.read_state().has_claimed

    def _discard(self, save: str) -> None:
        namespace = self._context.record.pod.namespace
        self._context.operate(lineages.discard(self._settings, namespace, save))

    async def _note(self, **fields: object) -> None:
        await asyncio.to_thread(self._context.folder.set, **fields)

    def _report(self, outcome: Outcome) -> asyncio.Task[None]:
        record = self._context.record
        return self._context.services.reporter.report(record.pod, record.name, outcome)


def _may_pass(error: BaseException) -> bool:
    """A program at work can be frozen in a state that lasts a moment, such as half a handshake."""
    return isinstance(error, SnapshotError) and error.reason in (Reason.DUMP_FAILED, Reason.UNSAFE)


def _grace_of(pod: Json) -> float:
    of_deletion = pod.get("metadata", {}).get("deletionGracePeriodSeconds")
    return float(of_deletion or pod.get("spec", {}).get("terminationGracePeriodSeconds", 0))
