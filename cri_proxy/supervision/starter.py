"""Sees a container's start through, from its plan until it runs or has failed to."""

import asyncio
import logging
from contextlib import ExitStack

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Outcome, Reason
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning.planner import Start
from warmpod.cri_proxy.supervision.capture import Capture
from warmpod.cri_proxy.supervision.captures import Captures
from warmpod.cri_proxy.supervision.context import ORPHAN_WAIT, Context
from warmpod.cri_proxy.supervision.pause import PauseCover
from warmpod.cri_proxy.supervision.recovery import Recovery
from warmpod.cri_proxy.supervision.workers import WorkerLost
from warmpod.lifecycle import messages, sleep_calls
from warmpod.lifecycle.plan import RestorePlan, failure_outcome
from warmpod.lifecycle.state import CAPTURING, STARTING, ContainerState, Phase, Undo, replace
from warmpod.linux import atomicfile

log = logging.getLogger(__name__)

# How long past its own deadline `create` may run.
_CREATE_SLACK = 3
# How long a start waits for its capture's worker.
_LISTEN_WAIT = 20
# The workers that carry out a plan's `create`.
_CREATORS = ("create", "restore")
# Of the time that a start has left: how long it may wait for room on its GPUs.
_TURN_SHARE = 0.5


class Starter:
    def __init__(
        self, context: Context, cover: PauseCover, recovery: Recovery, captures: Captures
    ) -> None:
        self._context, self._cover = context, cover
        self._recovery, self._captures = recovery, captures
        # The kubelet's call may go on to containerd, and containerd has answered it.
        self.planned = asyncio.Event()
        self.answered = asyncio.Event()
        self.has_succeeded = False
        # The restore goes on behind containerd's back, and the pod is being deleted meanwhile.
        self.is_detached = False
        self.is_unwanted = False

    async def start(self, seconds: float) -> None:
        context = self._context
        with ExitStack() as held:
            held.callback(self.planned.set)
            start = await context.services.planner.plan(context.folder, context.record, seconds)
            held.callback(start.end_turn)
            capture = await self._write_plan(start)
            if capture:
                await tasks.within(_LISTEN_WAIT, capture.listening)
            await self._take_turn(start)
            if isinstance(context.plan, RestorePlan):
                await self._begin_restore()
            self.planned.set()
            if context.plan is None:
                return
            if not await tasks.within(start.deadline + _CREATE_SLACK - tasks.now(), self.answered):
                await self._end_create(0)
                await self.answered.wait()
        context.reports.log_complaints()
        if capture and not (self.has_succeeded and context.phase() in CAPTURING):
            capture.cancel()
        await self._end_start(start.deadline + _CREATE_SLACK)

    async def adopt(self) -> None:
        """The earlier proxy's workers were cancelled when it ended."""
        context = self._context
        if self._recovery.is_owed():
            await self._cover.pause()
        deadline = tasks.now() + ORPHAN_WAIT
        state = context.folder.read_state()
        if state.phase is Phase.RESTORING and not state.is_detached:
            # The kubelet's call ended with that proxy, so containerd will not start the container.
            self._fail(Reason.INTERRUPTED, "the start was cancelled")
            await context.outwait(_CREATORS, 0)
        await context.outwait(("health", "release"), 0)
        await context.outwait(("capture", "checkpoint", "recover"), deadline)
        restarted = Outcome(Event.NOT_CAPTURED, "warmpod was restarted", Reason.INTERRUPTED)
        context.end(CAPTURING, restarted)
        await self._end_start(context.plan.deadline if isinstance(context.plan, RestorePlan) else 0)
        await self._recovery.settle()

    async def _write_plan(self, start: Start) -> Capture | None:
        def planned(now: ContainerState) -> ContainerState:
            for outcome in start.outcomes:
                now = now.reporting(outcome)
            snapshot = start.plan.snapshot if isinstance(start.plan, RestorePlan) else ""
            return replace(now.moved(Phase.PLANNED), snapshot=snapshot) if start.plan else now

        context, capture = self._context, None
        try:
            if start.plan or start.outcomes:
                context.reports.record(planned)
            if start.plan and context.phase() is Phase.PLANNED:
                atomicfile.write(context.folder.plan, start.plan)
                context.plan = start.plan
        finally:
            await context.reports.flush()
            if start.capture and context.plan:
                capture, _ = self._captures.begin(start.capture)
            elif start.capture:
                start.capture.claim.end(None)
        return capture

    async def _take_turn(self, start: Start) -> None:
        """Have idle containers make room on its GPUs. Nobody else takes it during the start."""
        context = self._context
        if context.plan and sleep_calls.may_any_sleep_beside(context.plan):
            seconds = (start.deadline - tasks.now()) * _TURN_SHARE
            is_granted = asyncio.Event()
            context.watch(self._hold_turn(seconds, is_granted))
            await tasks.within(seconds + _CREATE_SLACK, is_granted)

    async def _hold_turn(self, seconds: float, is_granted: asyncio.Event) -> None:
        context = self._context
        try:
            with await context.services.worker("turn", context.folder, seconds) as worker:
                await worker.next()
                is_granted.set()
                await self.answered.wait()
                worker.send(messages.Proceed())
                await worker.result()
        except (WorkerLost, OSError) as error:
            log.warning("%s: %s", context.folder.container_id[:12], error)
        finally:
            is_granted.set()
            context.reports.record(lambda now: now.without_start_claim())

    async def _begin_restore(self) -> None:
        context = self._context
        try:
            await context.services.detached_worker("restore", context.folder)
        except (WorkerLost, OSError, asyncio.TimeoutError) as error:
            self._fail(Reason.INTERRUPTED, f"its worker did not start: {error}")
            await context.reports.flush()

    def _fail(self, reason: Reason, detail: str, is_timeout: bool = False) -> None:
        outcome = failure_outcome(self._context.plan, SnapshotError(reason, detail))
        self._context.end(STARTING, outcome, is_timeout)

    async def _end_create(self, deadline: float) -> None:
        """If it is killed, the wrapper rolls back, and there is still time for a cold start."""
        context = self._context

        def is_busy() -> bool:
            state = context.folder.read_state()
            if self.is_detached:
                return state.is_detached and not self.is_unwanted
            # Once the kubelet's call has run out, a detached restore must have ended it.
            return state.phase in STARTING and not (deadline and state.is_detached)

        was_killed = await context.outwait(_CREATORS, deadline, is_busy)
        if was_killed and isinstance(context.plan, RestorePlan):
            self._fail(Reason.RESTORE_FAILED, "its process hung, and was killed", is_timeout=True)

    async def _end_start(self, deadline: float) -> None:
        """A cancelled call returns before the wrapper's worker has taken the restore back."""
        context = self._context
        if context.phase() is Phase.RESTORING:
            await self._end_create(deadline)
        if Undo.DISCARD in context.folder.read_state().undo:
            await self._follow_detached()
        if self._captures.current is None:
            self._fail(Reason.INTERRUPTED, "the start was cancelled")
        if not self.has_succeeded:
            await self._retract_restore_that_never_ran()
        await context.reports.flush()
        if isinstance(context.plan, RestorePlan):
            context.operate(self._reap())

    async def _retract_restore_that_never_ran(self) -> None:
        """containerd can give up on a start after its restore has been committed."""
        context = self._context
        if not context.folder.read_state().restored_at or await context.init():
            return
        if await context.services.containerd.has_started(context.folder.container_id):
            return
        cancelled = SnapshotError(Reason.INTERRUPTED, "the start was cancelled")
        outcome = failure_outcome(context.plan, cancelled)
        assert outcome

        def retracted(now: ContainerState) -> ContainerState:
            if Event.RESTORED in (report.outcome.event for report in now.reports):
                now = replace(now, reports=()).reporting(outcome)
            # containerd tries for only 5 s to delete it, and its processes would run on unseen.
            return replace(now, undo=now.undo | {Undo.DISCARD})

        context.reports.record(retracted)
        await self._recovery.settle()

    async def _reap(self) -> None:
        """A restore's worker that is stuck after its last step would keep the container's stdio."""
        await tasks.within(ORPHAN_WAIT, self._context.exited)
        await self._context.outwait(("restore",), tasks.now() + ORPHAN_WAIT)

    async def _follow_detached(self) -> None:
        """The container counts as running, and its restore goes on. Or it has just failed."""
        context = self._context
        assert isinstance(context.plan, RestorePlan) and context.plan.detach
        self.is_detached = True
        await self._cover.pause()
        context.followed_up.set()
        try:
            await self._end_create(context.plan.detach.limit + _CREATE_SLACK)
            if context.folder.read_state().is_detached:
                await context.outwait(_CREATORS, 0)
                why = "the container was stopped" if self.is_unwanted else "its worker died"
                self._fail(Reason.INTERRUPTED, why)
        finally:
            await self._recovery.settle()
            self.is_detached = False
