"""The owner of one container's life, from its start to its removal.

Workers record what they do in the container's state record, and may die at any step. Whatever
they leave undone, the supervisor finishes: it recovers the container, and reports the outcome.
"""

import asyncio
import functools
import logging
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from typing import Any

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.events import Event, Outcome, Reason
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import Call, failing_open
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.planner import PlannedCapture, Start
from warmpod.cri_proxy.supervision import health, post_start, savings
from warmpod.cri_proxy.supervision.capture import Capture
from warmpod.cri_proxy.supervision.pause import PauseCover, Send, restoring_probes
from warmpod.cri_proxy.supervision.reports import Reports
from warmpod.cri_proxy.supervision.services import Services
from warmpod.cri_proxy.supervision.sleep import SleepKeeper
from warmpod.cri_proxy.supervision.workers import Worker, WorkerLost
from warmpod.lifecycle import messages, sleep_calls
from warmpod.lifecycle.plan import Plan, RestorePlan, failure_outcome
from warmpod.lifecycle.state import (
    CAPTURING,
    STARTING,
    ContainerState,
    Phase,
    Report,
    Undo,
    replace,
)
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile
from warmpod.snapshot.archive import CheckpointRequest

log = logging.getLogger(__name__)

# How long past its own deadline `create` may run.
_CREATE_SLACK = 3
# How long a start waits for its capture's worker, and the kubelet for the follow-up of a start.
_LISTEN_WAIT, _FOLLOW_UP_WAIT = 20, 3
# How long a worker of an earlier proxy has to wind up.
_ORPHAN_WAIT = 30
# How long a finished capture may go on relaying the connections that its gate held.
_LINGER = 660
_POLL, _LONGEST_PAUSE = 0.2, 10
# The workers that carry out a plan's `create`.
_CREATORS = ("create", "restore")
# How long a container's next start waits for the files of a failed restore to be taken back.
_DISCARD_WAIT = 30
# Of the time that a start has left: how long it may wait for room on its GPUs.
_TURN_SHARE = 0.5

Work = Coroutine[Any, Any, object]


class Supervisor:
    def __init__(self, services: Services, folder: StateDir, record: CreateRecord) -> None:
        self._services, self.folder, self.record = services, folder, record
        self.plan: Plan | None = None
        self.health: health.HealthWatch | None = None
        self._capture: Capture | None = None
        self._sleep: SleepKeeper | None = None
        self._cover = PauseCover(self._give_way)
        self._reports = Reports(services.reporter, folder, record, self._weigh)
        self._task: asyncio.Task[None] | None = None
        # An operation is waited for when the container ends. A watcher is cancelled.
        self._operations: set[asyncio.Task[None]] = set()
        self._watchers: set[asyncio.Task[None]] = set()
        self._recovering, self._releasing = asyncio.Lock(), asyncio.Lock()
        self._planned, self._answered = asyncio.Event(), asyncio.Event()
        self._followed_up, self._exited = asyncio.Event(), asyncio.Event()
        self._start_ended = asyncio.Event()
        self._is_started = self._is_stopping = self._is_detached = self._is_unwanted = False

    # What the kubelet and the operator ask for.

    async def start(self, call: Call, seconds: float) -> bytes:
        self._task = tasks.spawn(
            "supervising a container", self._live(lambda: self._start(seconds))
        )
        try:
            await self._planned.wait()
            reply = await call.send()
            self._is_started = True
        finally:
            self._answered.set()
        # So that the kubelet's next container does not get a snapshot that has just failed.
        await tasks.within(_FOLLOW_UP_WAIT, self._followed_up)
        return reply

    def adopt(self) -> None:
        """Take over from an earlier proxy."""
        with failing_open("reading a plan"):
            self.plan = self.folder.read_plan() if os.path.exists(self.folder.plan) else None
        self._note_sleep()
        self._answered.set()
        self._task = tasks.spawn("supervising a container", self._live(self._adopt))

    @property
    def is_capturing(self) -> bool:
        return self._capture is not None

    @property
    def may_sleep(self) -> bool:
        return self._sleep is not None

    def awake(self) -> AbstractAsyncContextManager[None]:
        """Inside, the container does not sleep."""
        return self._sleep.awake() if self._sleep else nullcontext()

    @property
    def may_have_head_start(self) -> bool:
        return isinstance(self.plan, RestorePlan) and self.plan.head_start > 0

    @property
    def may_lock_shim(self) -> bool:
        is_starting = isinstance(self.plan, RestorePlan) and not self._answered.is_set()
        return is_starting and not os.path.exists(self.folder.detached)

    async def restarted(self) -> None:
        """The kubelet is about to start the container that takes this one's place."""
        if os.path.exists(self.folder.detached):
            await tasks.within(_DISCARD_WAIT, self._start_ended)
        if self.health:
            await self.health.restarted()

    async def exec_sync(self, send: Send, request: cri.ExecSyncRequest) -> bytes:
        """For a command in any container of the pod."""
        if self.plan is None:
            return await send()
        is_own = request.container_id == self.folder.container_id
        if is_own and not self._is_stopping and post_start.is_call(request, self.plan, self.folder):
            if self._is_detached:
                await self._start_ended.wait()
            return await post_start.answer(send, self.folder)
        if self._sleep:
            send = functools.partial(self._sleep.exec_sync, send, request)
        if self._is_detached and is_own:
            return await self._cover.exec_sync(send, request, restoring_probes(self.plan))
        answer = self._cover.exec_sync if is_own else self._cover.exec_sync_nearby
        return await answer(send, request, self.plan.liveness)

    async def before_stop(self) -> int:
        """Returns the seconds to add to the grace period."""
        self._note_stop()
        if self._sleep:
            await self._sleep.leave()
        return await self._cover.before_stop()

    def remove(self) -> asyncio.Future[None]:
        """containerd has removed the container. The result is done when no worker is left."""
        self._note_stop()
        self._exited.set()
        return self._task or tasks.spawn("removing a container", asyncio.sleep(0))

    async def capture_now(self, name: str) -> Outcome:
        """Raises SnapshotError."""
        if self.health:
            await self.health.checked.wait()
        self._require_idle()
        planned = await self._services.planner.on_demand(self.folder, self.record, name)
        try:
            self._require_idle()
            self.folder.move(Phase.GATED)
        except BaseException:
            planned.claim.end(None)
            raise
        capture, running = self._begin_capture(planned)
        await asyncio.shield(running)
        lost = Outcome(Event.NOT_CAPTURED, "the capture broke off", Reason.INTERNAL_ERROR)
        return capture.outcome or lost

    async def checkpoint(self, request: CheckpointRequest) -> messages.Done:
        done = messages.Done(Reason.INTERRUPTED, "the container is not running")

        async def write() -> None:
            nonlocal done
            try:
                with await self._services.worker("checkpoint", self.folder, request) as worker:
                    done = await worker.result()
            except Exception as error:  # noqa: BLE001 - the caller is told
                done = messages.Done(_failure(error).reason, _failure(error).detail)
            finally:
                await self._settle()

        if not self._exited.is_set() and self._phase() is not Phase.RESTORING:
            # A dump is not stopped half-way for a caller that has left.
            await asyncio.shield(self._own(self._operations, write()))
        return done

    # The container's life.

    async def _live(self, opening: Callable[[], Work]) -> None:
        try:
            with failing_open("starting a container"):
                await opening()
            self._followed_up.set()
            self._start_ended.set()
            if self.plan:
                await self._run()
        finally:
            self._exited.set()
            for watcher in self._watchers:
                watcher.cancel()
            while pending := self._operations | self._watchers:
                await asyncio.wait(pending)
            await self._settle()
            if self.plan:
                self._reports.record(lambda now: now.moved(Phase.STOPPED))
            await self._reports.posted()

    async def _start(self, seconds: float) -> None:
        with ExitStack() as held:
            held.callback(self._planned.set)
            start = await self._services.planner.plan(self.folder, self.record, seconds)
            held.callback(start.end_turn)
            capture = await self._write_plan(start)
            if capture:
                await tasks.within(_LISTEN_WAIT, capture.listening)
            await self._take_turn(start)
            if isinstance(self.plan, RestorePlan):
                await self._begin_restore()
            self._planned.set()
            if self.plan is None:
                return
            if not await tasks.within(start.deadline + _CREATE_SLACK - tasks.now(), self._answered):
                await self._end_create(0)
                await self._answered.wait()
        self._reports.log_complaints()
        if capture and not (self._is_started and self._phase() in CAPTURING):
            capture.cancel()
        await self._end_start(start.deadline + _CREATE_SLACK)

    async def _write_plan(self, start: Start) -> Capture | None:
        def planned(now: ContainerState) -> ContainerState:
            for outcome in start.outcomes:
                now = now.reporting(outcome)
            snapshot = start.plan.snapshot if isinstance(start.plan, RestorePlan) else ""
            return replace(now.moved(Phase.PLANNED), snapshot=snapshot) if start.plan else now

        capture = None
        try:
            if start.plan or start.outcomes:
                self._reports.record(planned)
            if start.plan and self._phase() is Phase.PLANNED:
                atomicfile.write(self.folder.plan, start.plan)
                self.plan = start.plan
                self._note_sleep()
        finally:
            await self._reports.flush()
            if start.capture and self.plan:
                capture = self._begin_capture(start.capture)[0]
            elif start.capture:
                start.capture.claim.end(None)
        return capture

    def _note_sleep(self) -> None:
        if self.plan and self.plan.container.sleep:
            self._sleep = SleepKeeper(self._services, self.folder, self.plan)

    async def _take_turn(self, start: Start) -> None:
        """Have idle containers make room on its GPUs. Nobody else takes it during the start."""
        if self.plan and sleep_calls.may_any_sleep_beside(self.plan):
            seconds = (start.deadline - tasks.now()) * _TURN_SHARE
            is_granted = asyncio.Event()
            self._own(self._watchers, self._hold_turn(seconds, is_granted))
            await tasks.within(seconds + _CREATE_SLACK, is_granted)

    async def _hold_turn(self, seconds: float, is_granted: asyncio.Event) -> None:
        try:
            with await self._services.worker("turn", self.folder, seconds) as worker:
                await worker.next()
                is_granted.set()
                await self._answered.wait()
                worker.send(messages.Proceed())
                await worker.result()
        except (WorkerLost, OSError) as error:
            log.warning("%s: %s", self.folder.container_id[:12], error)
        finally:
            is_granted.set()
            self._reports.record(lambda now: now.without_start_claim())

    async def _begin_restore(self) -> None:
        """Without this worker, the wrapper starts a Python of its own."""
        try:
            await self._services.detached_worker("restore", self.folder)
        except (WorkerLost, OSError, asyncio.TimeoutError) as error:
            log.warning("%s: no restore worker: %s", self.folder.container_id[:12], error)

    async def _end_create(self, deadline: float, is_detached: bool = False) -> None:
        """If it is killed, the wrapper rolls back, and there is still time for a cold start."""

        def is_busy() -> bool:
            state = self.folder.read_state()
            if is_detached:
                return state.is_detached and not self._is_unwanted
            # Once the kubelet's call has run out, a detached restore must have ended it.
            return state.phase in STARTING and not (deadline and state.is_detached)

        was_killed = await self._outwait(_CREATORS, is_busy, deadline)
        if was_killed and isinstance(self.plan, RestorePlan):
            late = SnapshotError(Reason.RESTORE_FAILED, "its process hung, and was killed")
            self._end(STARTING, failure_outcome(self.plan, late), is_timeout=True)

    async def _end_start(self, deadline: float) -> None:
        """A cancelled call returns before the wrapper's worker has taken the restore back."""
        if self._phase() is Phase.RESTORING:
            await self._end_create(deadline)
        if Undo.DISCARD in self.folder.read_state().undo:
            await self._follow_detached()
        if self._capture is None:
            given_up = SnapshotError(Reason.INTERRUPTED, "the start was cancelled")
            self._end(STARTING, failure_outcome(self.plan, given_up))
        await self._reports.flush()
        if isinstance(self.plan, RestorePlan):
            self._own(self._operations, self._reap())

    async def _reap(self) -> None:
        """A restore's worker that is stuck after its last step would keep the container's stdio."""
        await tasks.within(_ORPHAN_WAIT, self._exited)
        await self._outwait(("restore",), lambda: True, tasks.now() + _ORPHAN_WAIT)

    async def _follow_detached(self) -> None:
        """The container counts as running, and its restore goes on. Or it has just failed."""
        assert isinstance(self.plan, RestorePlan) and self.plan.detach
        self._is_detached = True
        await self._cover.pause()
        self._followed_up.set()
        try:
            await self._end_create(self.plan.detach.limit + _CREATE_SLACK, is_detached=True)
            if self.folder.read_state().is_detached:
                await self._outwait(_CREATORS, lambda: True, 0)
                why = "the container was stopped" if self._is_unwanted else "its worker died"
                self._end(
                    STARTING, failure_outcome(self.plan, SnapshotError(Reason.INTERRUPTED, why))
                )
        finally:
            await self._settle()
            self._is_detached = False

    async def _adopt(self) -> None:
        """The earlier proxy's workers were cancelled when it ended."""
        if self._owes_recovery():
            await self._cover.pause()
        deadline = tasks.now() + _ORPHAN_WAIT
        await self._outwait(("health", "release"), lambda: True, 0)
        await self._outwait(("capture", "checkpoint", "recover"), lambda: True, deadline)
        self._end(
            CAPTURING, Outcome(Event.NOT_CAPTURED, "warmpod was restarted", Reason.INTERRUPTED)
        )
        await self._end_start(self.plan.deadline if isinstance(self.plan, RestorePlan) else 0)
        await self._settle()

    async def _run(self) -> None:
        """From the end of the start until the container has exited."""
        init = await self._init()
        state = self.folder.read_state()
        if isinstance(plan := self.plan, RestorePlan) and state.restored_at:
            watched = plan.cold_start_seconds + health.GRACE + health.PERIOD
            is_young = init and time.time() < state.restored_at + watched
            if is_young or state.phase is Phase.VERIFYING:
                self.health = health.HealthWatch(self._services, self.folder, plan, self._report)
                self.health.is_stopping = self._is_stopping or not (init or self._is_started)
                checked = lambda: self._end((Phase.VERIFYING,), None)  # noqa: E731
                self._own(self._operations, self.health.run(init, self._exited, checked))
        if init and self._sleep:
            keeping = self._sleep.keep(self._exited, self._settle, self._reports.flush)
            self._own(self._operations, keeping)
        if init:
            self._own(self._watchers, self._release())
            exit_of = self._own(self._watchers, self._services.processes.exit_of(init))
            exit_of.add_done_callback(lambda _: self._exited.set())
            await self._exited.wait()

    async def _init(self) -> int:
        """The pid of the container's first process. 0 if it has exited, or never ran."""
        for pause in tasks.backoff(_POLL, _LONGEST_PAUSE):
            if (pid := await self._services.containerd.pid(self.folder.container_id)) is not None:
                return pid
            if await tasks.within(pause, self._exited):
                break
        return 0

    # Captures.

    def _begin_capture(self, planned: PlannedCapture) -> tuple[Capture, asyncio.Task[None]]:
        capture = self._capture = Capture(self._services, self.folder, planned, self._cover)
        if self._is_stopping:
            capture.cancel()
        return capture, self._own(self._operations, self._see_through(capture))

    async def _see_through(self, capture: Capture) -> None:
        failure = SnapshotError(Reason.INTERNAL_ERROR, "the capture could not record its outcome")
        try:
            with ExitStack() as stack:
                worker = await self._services.worker("capture", self.folder, capture.planned.plan)
                await capture.run(stack.enter_context(worker))
                if not self._exited.is_set():
                    stack.pop_all()
                    lingering = self._own(self._watchers, _linger(worker))
                    lingering.add_done_callback(lambda _: worker.kill())
        except Exception as error:  # noqa: BLE001 - the container runs on, and the cause is reported
            failure = _failure(error)
        finally:
            with failing_open("ending a capture"):
                self._end((Phase.PLANNED, *CAPTURING), failure.outcome(Event.NOT_CAPTURED))
                await self._reports.flush()
            capture.listening.set()
            made = capture.outcome and capture.outcome.event is Event.CAPTURED
            capture.planned.claim.end(
                capture.outcome.snapshot if capture.outcome and made else None
            )
            await self._settle()
            self._capture = None
            self._cover.resume()
            self._services.scores.sweep()
            if self._followed_up.is_set() and not self._exited.is_set():
                self._own(self._watchers, self._release())

    def _give_way(self) -> None:
        """The pod is being deleted. A restore that is still going on has served nobody."""
        self._is_unwanted = True
        if self._capture:
            self._capture.cancel()

    def _require_idle(self) -> None:
        if self._exited.is_set() or self._is_stopping:
            raise SnapshotError(Reason.INTERRUPTED, "the container is stopping")
        if self._capture or self._phase() is not Phase.RUNNING or self.folder.read_state().undo:
            detail = f"pod {self.record.pod.name} is already being captured"
            raise SnapshotError(Reason.CAPTURE_IN_PROGRESS, detail)

    # What follows every operation.

    async def _settle(self) -> None:
        """Carry out the undo records, for as long as that takes, and report what there is."""
        with failing_open("recovering a container"):
            async with self._recovering:
                await self._insist("recover", self._owes_recovery)
            if self._capture is None:
                self._cover.resume()
        with failing_open("reporting on a container"):
            await self._reports.flush()

    def _owes_recovery(self) -> bool:
        undo = self.folder.read_state().undo
        return bool(undo) and not (Undo.WAKE in undo and sleep_calls.has_worker(self.folder))

    async def _release(self) -> None:
        """A workload that uses the control directory waits for us even if it starts cold."""

        def is_waiting() -> bool:
            uses_it = self.plan and self.plan.container.control_dir
            return bool(uses_it) and not (self._capture or self.folder.read_state().is_released)

        async with self._releasing:
            await self._insist("release", is_waiting)

    async def _insist(self, command: str, is_needed: Callable[[], bool]) -> None:
        for pause in tasks.backoff(_POLL, _LONGEST_PAUSE):
            if not is_needed():
                return
            try:
                with await self._services.worker(command, self.folder) as worker:
                    await worker.result(is_open_ended=command == "release")
                return
            except (WorkerLost, OSError) as error:
                log.warning("%s: %s; trying again", self.folder.container_id[:12], error)
            if await tasks.within(pause, self._exited):
                return

    async def _weigh(self, report: Report) -> Outcome:
        outcome, plan, capture = report.outcome, self.plan, self._capture
        scores = self._services.scores
        if isinstance(plan, RestorePlan) and outcome.event is Event.FALLBACK:
            return await scores.fell_back(plan, report)
        if isinstance(plan, RestorePlan) and outcome.event is Event.RESTORED:
            scores.restored(plan)
            if self._services.kube.is_configured and not self._exited.is_set():
                created = os.stat(self.folder.create_record).st_mtime
                counted = outcome.cold_start_seconds - sum(outcome.phases.values())
                self._own(
                    self._watchers, savings.follow(self._services.kube, plan, created, counted)
                )
        is_ending = outcome.event in (Event.CAPTURED, Event.NOT_CAPTURED)
        if capture and is_ending and capture.outcome is None:
            outcome = capture.outcome = capture.explained(outcome)
            if not capture.is_cancelled and capture.planned.plan.on_demand is None:
                await scores.not_captured(capture.planned.plan, outcome)
        return outcome

    # Small parts.

    def _phase(self) -> Phase:
        return self.folder.read_state().phase

    def _end(
        self, phases: tuple[Phase, ...], outcome: Outcome | None, is_timeout: bool = False
    ) -> None:
        if self._phase() in phases:
            self._reports.record(lambda now: now.ended(phases, outcome, is_timeout))

    def _report(self, outcome: Outcome) -> None:
        self._services.reporter.report(self.record.pod, self.record.name, outcome)

    def _note_stop(self) -> None:
        self._is_stopping = True
        self._give_way()
        if self.health:
            self.health.is_stopping = True

    def _own(self, group: set[asyncio.Task[None]], work: Work) -> asyncio.Task[None]:
        task = tasks.spawn("a container's operation", work)
        group.add(task)
        task.add_done_callback(group.discard)
        return task

    async def _outwait(
        self, commands: tuple[str, ...], is_busy: Callable[[], bool], deadline: float
    ) -> bool:
        """Wait for workers that are not our children. True if they had to be killed."""
        processes = self._services.processes
        while is_busy() and (pids := await processes.find(self.folder, commands)):
            if tasks.now() >= deadline:
                for pid in pids:
                    processes.kill(pid)
                return True
            await asyncio.sleep(_POLL)
        return False


async def _linger(worker: Worker) -> None:
    await asyncio.wait([asyncio.ensure_future(worker.exited())], timeout=_LINGER)


def _failure(error: Exception) -> SnapshotError:
    if isinstance(error, WorkerLost):
        return SnapshotError(Reason.INTERNAL_ERROR, str(error))
    return as_snapshot_error(error)
