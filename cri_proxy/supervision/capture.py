"""The supervisor's side of one capture: it tells the worker when it may pause and publish."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from typing import Any

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.events import Outcome, Reason
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning.planner import PlannedCapture
from warmpod.cri_proxy.supervision.pause import PauseCover
from warmpod.cri_proxy.supervision.services import Services
from warmpod.cri_proxy.supervision.workers import Worker
from warmpod.lifecycle import messages
from warmpod.lifecycle.state_dir import StateDir

# Takes the directory in which a save is being made.
Upload = Callable[[str], Coroutine[Any, Any, None]]


class Capture:
    def __init__(
        self,
        services: Services,
        folder: StateDir,
        planned: PlannedCapture,
        cover: PauseCover,
        upload: Upload | None = None,
    ) -> None:
        self._services, self._folder, self._cover = services, folder, cover
        self.planned = planned
        # Set once the container may be started, whether or not the worker came up.
        self.listening = asyncio.Event()
        self.is_cancelled = False
        self.outcome: Outcome | None = None
        self._worker: Worker | None = None
        self._slot = ExitStack()
        self.refusal: SnapshotError | None = None
        # For a save: its id, its upload, and the worker's last message.
        self._upload, self.save_id = upload, ""
        self.uploading: asyncio.Task[None] | None = None
        self.done: messages.Done | None = None

    def cancel(self) -> None:
        self.is_cancelled = True
        if self._worker:
            self._worker.cancel()

    async def run(self, worker: Worker) -> None:
        """Until the worker has recorded an outcome. Raises WorkerLost."""
        self._worker = worker
        answering: asyncio.Task[None] | None = None
        steps: dict[type, Callable[[], Awaitable[None]]] = {
            messages.MayPause: self._cover_probes,
            messages.MayFreeze: self._take_slot,
            messages.MayPublish: self._require_unchanged,
            messages.MayEnd: self._await_upload,
        }
        if self.is_cancelled:
            worker.cancel()
        try:
            while not isinstance(message := await worker.next(), messages.Done):
                if isinstance(message, messages.Listening):
                    self.listening.set()
                    # It waits for containerd now, and is cancelled if the start fails.
                    worker.deadline = math.inf
                elif isinstance(message, messages.Staged):
                    assert self._upload
                    self.save_id = os.path.basename(message.path)
                    self.uploading = asyncio.create_task(self._upload(message.path))
                elif isinstance(message, messages.Terminating):
                    self._cover.pre_stop_arrived()
                elif isinstance(message, messages.Thawed):
                    if answering:
                        answering.cancel()
                    self._slot.close()
                elif isinstance(message, messages.Resumed):
                    if not self._folder.read_state().undo:
                        self._cover.resume()
                else:
                    worker.deadline = math.inf
                    # In a task, so that the worker's heartbeats are still checked meanwhile.
                    step = steps[type(message)]
                    answering = tasks.spawn("answering a capture", self._answer(worker, step))
            self.done = message
        finally:
            if answering:
                answering.cancel()
                await asyncio.wait([answering])
            self._slot.close()

    def explained(self, outcome: Outcome) -> Outcome:
        """The worker knows only that it was cancelled."""
        if self.refusal and outcome.reason is Reason.INTERRUPTED:
            return self.refusal.outcome(outcome.event)
        return outcome

    async def _answer(self, worker: Worker, step: Callable[[], Awaitable[None]]) -> None:
        try:
            await step()
            worker.send(messages.Proceed())
        except Exception as error:
            self.refusal = as_snapshot_error(error)
            self.cancel()
            if not isinstance(error, SnapshotError):
                raise

    async def _await_upload(self) -> None:
        assert self.uploading
        await asyncio.shield(self.uploading)

    async def _take_slot(self) -> None:
        await self._services.pause_slots.acquire()
        self._slot.callback(self._services.pause_slots.release)

    async def _cover_probes(self) -> None:
        self.planned.claim.note_ready()
        if not self.is_cancelled:
            await self._cover.pause()

    async def _require_unchanged(self) -> None:
        if not self.planned.plan.save and not await self._services.planner.is_current(self.planned):
            detail = "a ConfigMap or Secret changed after the container started"
            raise SnapshotError(Reason.INTERRUPTED, detail)
