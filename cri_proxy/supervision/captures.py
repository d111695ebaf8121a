"""Begins a container's captures and checkpoints, and sees that each ends with an outcome."""

import asyncio
from contextlib import ExitStack

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.events import Event, Outcome, Reason
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.planning.planner import PlannedCapture
from warmpod.cri_proxy.supervision.capture import Capture, Upload
from warmpod.cri_proxy.supervision.context import Context
from warmpod.cri_proxy.supervision.pause import PauseCover
from warmpod.cri_proxy.supervision.recovery import Recovery
from warmpod.cri_proxy.supervision.workers import Worker, WorkerLost
from warmpod.lifecycle import messages
from warmpod.lifecycle.plan import SaveOrder
from warmpod.lifecycle.state import CAPTURING, Phase
from warmpod.snapshot.archive import CheckpointRequest

# How long a finished capture may go on relaying the connections that its gate held.
_LINGER = 660

_LOCK_WAIT = 0.05


class Captures:
    def __init__(self, context: Context, cover: PauseCover, recovery: Recovery) -> None:
        self._context, self._cover, self._recovery = context, cover, recovery
        self.current: Capture | None = None

    def begin(
        self, planned: PlannedCapture, upload: Upload | None = None
    ) -> tuple[Capture, asyncio.Task[None]]:
        context = self._context
        capture = Capture(context.services, context.folder, planned, self._cover, upload)
        self.current = capture
        if context.is_stopping:
            capture.cancel()
        return capture, context.operate(self._see_through(capture))

    async def on_demand(self, name: str) -> Outcome:
        """Raises SnapshotError."""
        context = self._context
        self._require_idle()
        planned = await context.services.planner.on_demand(context.folder, context.record, name)
        capture, running = self._begin_on_running(planned)
        await asyncio.shield(running)
        lost = Outcome(Event.NOT_CAPTURED, "the capture broke off", Reason.INTERNAL_ERROR)
        return capture.outcome or lost

    async def save(self, order: SaveOrder, upload: Upload) -> str:
        """Returns its id once `upload` has ended too. Raises SnapshotError."""
        context = self._context
        self._require_idle()
        planned = await context.services.planner.for_save(context.folder, context.record, order)
        capture, running = self._begin_on_running(planned, upload)
        try:
            # The worker always gets a moment to say what grace period it would need.
            seconds = None if order.deadline is None else max(1, order.deadline - tasks.now())
            if not (await asyncio.wait([running], timeout=seconds))[0]:
                detail = f"it had not ended near the end of the grace period of {order.grace:.0f} s"
                capture.refusal = SnapshotError(Reason.GRACE_TOO_SHORT, detail)
                capture.cancel()
                await asyncio.shield(running)
            if context.folder.read_state().final_save:
                return capture.save_id
            done = capture.done or messages.Done(Reason.INTERRUPTED, "its worker died")
            if done.reason:
                raise capture.refusal or SnapshotError(done.reason, done.detail)
            assert capture.uploading
            await capture.uploading
            return capture.save_id
        finally:
            if not running.done():
                capture.cancel()
            if capture.uploading:
                capture.uploading.cancel()

    async def cancel(self, deadline: float) -> None:
        """End any capture, and wait until the container runs as before."""
        while self.current and tasks.now() < deadline:
            self.current.cancel()
            await asyncio.sleep(_LOCK_WAIT)

    def _begin_on_running(
        self, planned: PlannedCapture, upload: Upload | None = None
    ) -> tuple[Capture, asyncio.Task[None]]:
        try:
            self._require_idle()
            # Nothing may come between the check and this write, and the event loop cannot wait.
            self._context.folder.update(lambda now: now.moved(Phase.GATED), patience=_LOCK_WAIT)
        except BaseException:
            planned.claim.end(None)
            raise
        return self.begin(planned, upload)

    async def checkpoint(self, request: CheckpointRequest) -> messages.Done:
        context = self._context
        done = messages.Done(Reason.INTERRUPTED, "the container is not running")

        async def write() -> None:
            nonlocal done
            try:
                with await context.services.worker("checkpoint", context.folder, request) as worker:
                    done = await worker.result()
            except Exception as error:  # noqa: BLE001 - the caller is told
                done = messages.Done(_failure(error).reason, _failure(error).detail)
            finally:
                await self._recovery.settle()

        if not context.exited.is_set() and context.phase() is not Phase.RESTORING:
            # A dump is not stopped half-way for a caller that has left.
            await asyncio.shield(context.operate(write()))
        return done

    async def weigh(self, outcome: Outcome) -> Outcome:
        """Score the outcome if it ends the current capture."""
        capture = self.current
        is_ending = outcome.event in (Event.CAPTURED, Event.NOT_CAPTURED)
        if not (capture and is_ending and capture.outcome is None):
            return outcome
        capture.outcome = capture.explained(outcome)
        if not capture.is_cancelled and capture.planned.plan.on_demand is None:
            await self._context.services.scores.not_captured(capture.planned.plan, capture.outcome)
        return capture.outcome

    async def _see_through(self, capture: Capture) -> None:
        context = self._context
        failure = SnapshotError(Reason.INTERNAL_ERROR, "the capture could not record its outcome")
        try:
            await self._run_worker(capture)
        except Exception as error:  # noqa: BLE001 - the container runs on, and the cause is reported
            failure = _failure(error)
        finally:
            with failing_open("ending a capture"):
                # Whoever has asked for a save reports on it.
                lost = None if capture.planned.plan.save else failure.outcome(Event.NOT_CAPTURED)
                context.end((Phase.PLANNED, *CAPTURING), lost)
                await context.reports.flush()
            capture.listening.set()
            outcome = capture.outcome
            made = outcome.snapshot if outcome and outcome.event is Event.CAPTURED else None
            capture.planned.claim.end(made)
            await self._recovery.settle()
            self.current = None
            self._cover.resume()
            context.services.scores.sweep()
            if context.followed_up.is_set() and not context.exited.is_set():
                context.watch(self._recovery.release())

    async def _run_worker(self, capture: Capture) -> None:
        context = self._context
        with ExitStack() as stack:
            worker = await context.services.worker("capture", context.folder, capture.planned.plan)
            await capture.run(stack.enter_context(worker))
            if not context.exited.is_set():
                stack.pop_all()
                context.watch(_linger(worker)).add_done_callback(lambda _: worker.kill())

    def _require_idle(self) -> None:
        context = self._context
        if context.exited.is_set() or context.is_stopping:
            raise SnapshotError(Reason.INTERRUPTED, "the container is stopping")
        state = context.folder.read_state()
        if self.current or state.phase is not Phase.RUNNING or state.undo:
            detail = f"pod {context.record.pod.name} is already being captured"
            raise SnapshotError(Reason.CAPTURE_IN_PROGRESS, detail)


async def _linger(worker: Worker) -> None:
    await asyncio.wait([asyncio.ensure_future(worker.exited())], timeout=_LINGER)


def _failure(error: Exception) -> SnapshotError:
    if isinstance(error, WorkerLost):
        return SnapshotError(Reason.INTERNAL_ERROR, str(error))
    return as_snapshot_error(error)
