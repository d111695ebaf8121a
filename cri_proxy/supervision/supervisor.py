"""The owner of one container's life, from its start to its removal.

Workers record what they do in the container's state record, and may die at any step. Whatever
they leave undone, the supervisor finishes: it recovers the container, and reports the outcome.
"""

import asyncio
import functools
import os
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from warmpod.api.events import Event, Outcome
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import Call, failing_open
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.sharing import lineages
from warmpod.cri_proxy.supervision import health, post_start
from warmpod.cri_proxy.supervision.captures import Captures
from warmpod.cri_proxy.supervision.context import Context, Work
from warmpod.cri_proxy.supervision.pause import PauseCover, Send, is_form_of, restoring_probes
from warmpod.cri_proxy.supervision.recovery import Recovery
from warmpod.cri_proxy.supervision.saves import SaveKeeper, resumed_save
from warmpod.cri_proxy.supervision.services import Services
from warmpod.cri_proxy.supervision.sleep import SleepKeeper
from warmpod.cri_proxy.supervision.starter import Starter
from warmpod.lifecycle import messages
from warmpod.lifecycle.plan import Plan, RestorePlan
from warmpod.lifecycle.state import Phase, Report
from warmpod.lifecycle.state_dir import StateDir
from warmpod.snapshot.archive import CheckpointRequest

# How long the kubelet waits for the follow-up of a start.
_FOLLOW_UP_WAIT = 3
# How long a container's next start waits for the files of a failed restore to be taken back.
_DISCARD_WAIT = 30


class Supervisor:
    def __init__(self, services: Services, folder: StateDir, record: CreateRecord) -> None:
        self.folder, self.record = folder, record
        self.health: health.HealthWatch | None = None
        self._context = Context(services, folder, record, self._weigh)
        self._cover = PauseCover(self._give_way)
        self._recovery = Recovery(self._context, self._cover, lambda: self.is_capturing)
        self._captures = Captures(self._context, self._cover, self._recovery)
        self._starter = Starter(self._context, self._cover, self._recovery, self._captures)
        self._sleep: SleepKeeper | None = None
        self._saves: SaveKeeper | None = None
        self._task: asyncio.Task[None] | None = None
        self._start_ended = asyncio.Event()

    @property
    def plan(self) -> Plan | None:
        return self._context.plan

    @property
    def is_capturing(self) -> bool:
        return self._captures.current is not None

    @property
    def may_sleep(self) -> bool:
        return self._sleep is not None

    @property
    def may_have_head_start(self) -> bool:
        return isinstance(self.plan, RestorePlan) and self.plan.head_start > 0

    @property
    def may_lock_shim(self) -> bool:
        is_starting = isinstance(self.plan, RestorePlan) and not self._starter.answered.is_set()
        return is_starting and not os.path.exists(self.folder.detached)

    async def start(self, call: Call, seconds: float) -> bytes:
        starter = self._starter
        self._begin_life(lambda: starter.start(seconds))
        try:
            await starter.planned.wait()
            self._note_sleep()
            reply = await call.send()
            starter.has_succeeded = True
        finally:
            starter.answered.set()
        # So that the kubelet's next container does not get a snapshot that has just failed.
        await tasks.within(_FOLLOW_UP_WAIT, self._context.followed_up)
        return reply

    def adopt(self) -> None:
        """Take over from an earlier proxy."""
        with failing_open("reading a plan"):
            if os.path.exists(self.folder.plan):
                self._context.plan = self.folder.read_plan()
        self._note_sleep()
        self._starter.answered.set()
        self._begin_life(self._starter.adopt)

    def awake(self) -> AbstractAsyncContextManager[None]:
        """Inside, the container does not sleep."""
        return self._sleep.awake() if self._sleep else nullcontext()

    async def restarted(self) -> None:
        """The kubelet is about to start the container that takes this one's place."""
        await tasks.within(_DISCARD_WAIT, self._start_ended)
        if self.health:
            await self.health.restarted()

    async def ended(self) -> None:
        """Wait for its last entry in the ledger, which the pod's next container goes by."""
        if self._task:
            await asyncio.wait([self._task], timeout=_DISCARD_WAIT)

    async def exec_sync(self, send: Send, request: cri.ExecSyncRequest) -> bytes:
        """For a command in any container of the pod."""
        plan, is_own = self.plan, request.container_id == self.folder.container_id
        if plan is None:
            return await send()
        is_running = is_own and not self._context.is_stopping
        if is_running and post_start.is_call(request, plan, self.folder):
            if self._starter.is_detached:
                await self._start_ended.wait()
            return await post_start.answer(send, self.folder)
        is_pre_stop = is_form_of(tuple(request.cmd), plan.liveness.pre_stop_command)
        # The hook could end the very program that is to be saved.
        if is_running and is_pre_stop and not request.timeout and await self.save_for_stop(None):
            return cri.ExecSyncResponse().SerializeToString()
        if self._sleep:
            send = functools.partial(self._sleep.exec_sync, send, request)
        if self._starter.is_detached and is_own:
            return await self._cover.exec_sync(send, request, restoring_probes(plan))
        answer = self._cover.exec_sync if is_own else self._cover.exec_sync_nearby
        return await answer(send, request, plan.liveness)

    async def save_for_stop(self, grace: float | None) -> bool:
        """True if the container has been saved in place of its stop."""
        if not self.record.lineage or self._starter.is_detached:
            return False
        # After the proxy's restart, the last one's workers may still be winding up.
        await tasks.within(grace or _FOLLOW_UP_WAIT, self._start_ended)
        with failing_open("saving a container"):
            return self._saves is not None and await self._saves.before_stop(grace)
        return False

    async def before_stop(self) -> int:
        """Returns the seconds to add to the grace period."""
        self._note_stop()
        if self._sleep:
            await self._sleep.leave()
        return await self._cover.before_stop()

    def remove(self) -> asyncio.Future[None]:
        """containerd has removed the container. The result is done when no worker is left."""
        self._note_stop()
        self._context.exited.set()
        return self._task or tasks.spawn("removing a container", asyncio.sleep(0))

    async def capture_now(self, name: str) -> Outcome:
        """Raises SnapshotError."""
        if self.health:
            await self.health.checked.wait()
        return await self._captures.on_demand(name)

    async def checkpoint(self, request: CheckpointRequest) -> messages.Done:
        return await self._captures.checkpoint(request)

    def _begin_life(self, opening: Callable[[], Work]) -> None:
        self._task = tasks.spawn("supervising a container", self._live(opening))

    async def _live(self, opening: Callable[[], Work]) -> None:
        context = self._context
        try:
            with failing_open("starting a container"):
                await opening()
            context.followed_up.set()
            if self.plan and self.record.lineage:
                self._saves = SaveKeeper(context, self._captures, self.plan, self.awake)
                context.operate(self._saves.keep())
            elif self.plan and (save := resumed_save(self.plan, self.folder.read_state())):
                # It has named the save. A later crash must not take it back to that.
                namespace = self.record.pod.namespace
                context.operate(lineages.discard(self.plan.settings, namespace, save))
            self._start_ended.set()
            if self.plan:
                await self._run()
        finally:
            await context.wind_up()
            await self._recovery.settle()
            if self.plan:
                context.reports.record(lambda now: now.moved(Phase.STOPPED))
            await context.reports.posted()

    async def _run(self) -> None:
        """From the end of the start until the container has exited."""
        context = self._context
        init = await context.init()
        self._watch_health(init)
        if not init:
            return
        self._note_sleep()
        if self._sleep:
            keeping = self._sleep.keep(context.exited, self._recovery.settle, context.reports.flush)
            context.operate(keeping)
        context.watch(self._recovery.release())
        exit_of = context.watch(context.services.processes.exit_of(init))
        exit_of.add_done_callback(lambda _: context.exited.set())
        await context.exited.wait()

    def _watch_health(self, init: int) -> None:
        context, plan, state = self._context, self.plan, self.folder.read_state()
        if not (isinstance(plan, RestorePlan) and state.restored_at):
            return
        if plan.is_resume:
            # Its save is used once, so there is no snapshot to judge.
            context.end((Phase.VERIFYING,), None)
            return
        watched = plan.cold_start_seconds + health.GRACE + health.PERIOD
        is_young = init and time.time() < state.restored_at + watched
        if is_young or state.phase is Phase.VERIFYING:
            reporter = context.services.reporter
            report = functools.partial(reporter.report, self.record.pod, self.record.name)
            self.health = health.HealthWatch(context.services, self.folder, plan, report)
            has_run = init or self._starter.has_succeeded
            self.health.is_stopping = context.is_stopping or not has_run
            checked = functools.partial(context.end, (Phase.VERIFYING,), None)
            context.operate(self.health.run(init, context.exited, checked))

    async def _weigh(self, report: Report) -> Outcome:
        outcome, plan, services = report.outcome, self.plan, self._context.services
        if isinstance(plan, RestorePlan) and outcome.event is Event.FALLBACK and not plan.is_resume:
            return await services.scores.fell_back(plan, report)
        if isinstance(plan, RestorePlan) and outcome.event is Event.RESTORED:
            services.scores.restored(plan)
        return await self._captures.weigh(outcome)

    def _note_sleep(self) -> None:
        if self.plan and self.plan.container.sleep and not self._sleep:
            self._sleep = SleepKeeper(self._context.services, self.folder, self.plan)

    def _note_stop(self) -> None:
        self._context.is_stopping = True
        self._give_way()
        if self.health:
            self.health.is_stopping = True

    def _give_way(self) -> None:
        """The pod is being deleted. A restore that is still going on has served nobody."""
        self._starter.is_unwanted = True
        if self._captures.current:
            self._captures.current.cancel()
