"""Workers that keep a real state record, and can die, stop or hang at any of their steps."""

import asyncio
import itertools
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from tests.virtual_time import as_owner
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Outcome, Reason
from warmpod.cri_proxy import tasks
from warmpod.lifecycle import messages
from warmpod.lifecycle.plan import CapturePlan, RestorePlan
from warmpod.lifecycle.state import CAPTURING, BadTransition, Phase, Undo
from warmpod.lifecycle.state_dir import locked
from warmpod.lifecycle.steps import Step
from warmpod.shim.starting import rollback

FAULTS = ("die", "stop", "hang")
STEPS = (
    *(Step.CREATE, Step.RESTORE_MEMORY, Step.COMMITTED, Step.HEALTH_CHECK),
    *(Step.WAIT_READY, Step.HOOKS, Step.DUMP, Step.RESUME, Step.PACK, Step.PUBLISH),
    *(Step.RECOVER, Step.RELEASE),
)
LONG_RESTORE = 180
_pids = itertools.count(100)


class Worker:
    """To the supervisor it is a lifecycle.child.Child."""

    def __init__(self, container, command):
        self.container, self.folder, self.command = container, container.folder, command
        self.pid, self.is_cancelled, self._is_stopped = next(_pids), False, False
        self._inbox, self._outbox = asyncio.Queue(), asyncio.Queue()
        self.task = as_owner(None, asyncio.ensure_future, getattr(self, f"_{command}")())
        beating = as_owner(None, asyncio.ensure_future, self._beat())
        for ending in (lambda _: beating.cancel(), lambda _: self._outbox.put_nowait(None)):
            as_owner(None, self.task.add_done_callback, ending)
        container.workers.append(self)

    def send(self, message):
        if not self.is_cancelled:
            self._inbox.put_nowait(message)

    def hang_up(self):
        self.is_cancelled = True
        self._inbox.put_nowait(None)

    def close(self):
        pass

    async def receive(self, seconds):
        if (message := await asyncio.wait_for(self._outbox.get(), seconds)) is None:
            raise ConnectionResetError
        return message

    async def wait(self):
        await asyncio.wait([self.task])
        return -9

    def kill(self):
        self.task.cancel()

    async def _beat(self):
        while not self._is_stopped:
            self._outbox.put_nowait(messages.Alive())
            await asyncio.sleep(5)

    async def _step(self, step, seconds=1):
        self._outbox.put_nowait(messages.Progress(step, 10 + seconds))
        self.container.reached[step].set()
        if faults := self.container.faults.get(step):
            if (fault := faults.pop()) == "die":
                raise asyncio.CancelledError
            if isinstance(fault, SnapshotError):
                raise fault
            self._is_stopped = fault == "stop"
            await asyncio.Event().wait()
        await asyncio.sleep(seconds)

    def _check(self):
        if self.is_cancelled or not self.container.is_alive:
            raise SnapshotError(Reason.INTERRUPTED, "it was cancelled")

    async def _ask(self, question=None):
        if question:
            self._check()
            self._outbox.put_nowait(question)
        if (answer := await self._inbox.get()) is None:
            self._check()
        return answer

    async def _restore(self):
        plan = self.folder.read_plan()
        self._outbox.put_nowait(messages.Listening())
        while not self.container.is_called:
            await asyncio.sleep(0.05)
            if tasks.now() > plan.deadline or self.folder.read_state().phase is not Phase.PLANNED:
                return False
        return await self._create()

    async def _detach(self, times):
        await asyncio.sleep(times.create - tasks.now())
        self.folder.owe(Undo.DISCARD)
        Path(self.folder.detached).touch()
        await asyncio.sleep(times.start - tasks.now())
        self.container.may_start.set()

    async def _create(self):
        """True if the container was made by its plan."""
        plan, container = self.folder.read_plan(), self.container
        await self._step(Step.CREATE, 0.1)
        if self.folder.read_state().phase is not Phase.PLANNED:
            return False
        try:
            if isinstance(plan, RestorePlan):
                self.folder.move(Phase.RESTORING)
                if plan.detach and self.command == "restore":
                    await self._detach(plan.detach)
                await self._step(Step.RESTORE_MEMORY, LONG_RESTORE if plan.detach else 1)
                if container.status in ("exited", "removed"):
                    raise SnapshotError(Reason.INTERRUPTED, "its processes are gone")
                self.folder.set(is_released=True)
                container.is_released = True
                self.folder.update(lambda now: now.committed(Outcome(Event.RESTORED, "Restored")))
                await self._step(Step.COMMITTED, 0)
            elif isinstance(plan, CapturePlan):
                container.is_alive = True
                container.created.set()
                await asyncio.sleep(0.5)
        except SnapshotError as failure:
            rollback.record(self.folder, plan, failure)
            return False
        except BadTransition:
            return False
        return True

    @asynccontextmanager
    async def _owing(self, undo):
        """Only a failure that the worker survives is undone by the worker."""
        self.folder.owe(undo)
        self.container.held.add(undo)
        try:
            yield
        except SnapshotError:
            self._undo(undo)
            raise
        self._undo(undo)

    def _undo(self, undo):
        self.container.held.discard(undo)
        self.folder.undone(undo)

    async def _dump(self):
        async with self._owing(Undo.THAW):
            await self._step(Step.DUMP, self.container.dump_seconds)
            await self._step(Step.RESUME)

    async def _capture(self):
        try:
            await self._take(await self._ask())
            outcome = Outcome(Event.CAPTURED, "Captured", snapshot="new")
        except SnapshotError as failure:
            outcome = failure.outcome(Event.NOT_CAPTURED)
        except BadTransition:
            outcome = Outcome(Event.NOT_CAPTURED, "too late", Reason.INTERNAL_ERROR)
        self.folder.update(lambda now: now.ended((Phase.PLANNED, *CAPTURING), outcome))
        self._outbox.put_nowait(messages.Done())

    async def _take(self, plan):
        if plan.on_demand is None:
            self._outbox.put_nowait(messages.Listening())
            while not self.container.created.is_set():
                await asyncio.sleep(0.1)
                if self.is_cancelled:
                    self._check()
            self.folder.move(Phase.GATED)
            await self._step(Step.WAIT_READY, 3)
        await self._ask(messages.MayPause())
        try:
            self.folder.move(Phase.PAUSED)
            async with self.container.lock, self._owing(Undo.HOOKS):
                await self._step(Step.HOOKS, self.container.hook_seconds)
                try:
                    await self._ask(messages.MayFreeze())
                    await self._dump()
                except SnapshotError:
                    self._outbox.put_nowait(messages.Thawed())
                    raise
                self._outbox.put_nowait(messages.Thawed())
                self._check()
            self.folder.set(is_released=True)
            self.container.is_released = True
        except SnapshotError:
            self._outbox.put_nowait(messages.Resumed())
            raise
        self._outbox.put_nowait(messages.Resumed())
        self.folder.move(Phase.PACKING)
        await self._step(Step.PACK)
        await self._ask(messages.MayPublish())
        await self._step(Step.PUBLISH)

    async def _checkpoint(self):
        async with self.container.lock:
            await self._dump()
        self._outbox.put_nowait(messages.Done())

    async def _recover(self):
        async with self.container.lock:
            await self._step(Step.RECOVER)
            if Undo.DISCARD in self.folder.read_state().undo:
                self.container.discard()
            if Undo.WAKE in self.folder.read_state().undo:
                self.container.held.discard(Undo.WAKE)
                self.folder.update(lambda now: now.woken())
            for undo in self.folder.read_state().undo:
                self._undo(undo)
        self._outbox.put_nowait(messages.Done())

    async def _sleep(self):
        """A process that dies is out of sight a moment before the kernel drops its locks."""
        (lock := ExitStack()).enter_context(locked(self.folder.sleep_lock))
        self._outbox.put_nowait(messages.Listening())
        try:
            await self.container.exited.wait()
        finally:
            asyncio.get_running_loop().call_later(self.container.lock_lag, lock.close)

    async def _release(self):
        if self.container.faults.get(Step.RELEASE, [None])[-1:] == ["hang"]:
            # Only its heartbeat is checked, since it waits for as long as the workload takes.
            self.container.faults[Step.RELEASE][-1] = "stop"
        await self._step(Step.RELEASE)
        self.container.is_released = True
        self.folder.set(is_released=True)
        self._outbox.put_nowait(messages.Done())

    async def _health(self):
        done = messages.Done(Reason.NEVER_READY, "the container exited before it was ready")
        with suppress(SnapshotError):
            await self._step(Step.HEALTH_CHECK)
            done = messages.Done() if self.container.is_alive else done
        self._outbox.put_nowait(done)
