"""The proxy's side of a container that sleeps: it keeps the worker alive, and asks it to wake."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.status.counters import COUNTERS
from warmpod.cri_proxy.supervision import pause, workers
from warmpod.cri_proxy.supervision.pause import Send
from warmpod.cri_proxy.supervision.services import Services
from warmpod.cri_proxy.supervision.workers import WorkerLost
from warmpod.lifecycle import channel, sleep_calls
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.sleep_calls import SleepCall, SleepStatus
from warmpod.lifecycle.state import Phase, Undo
from warmpod.lifecycle.state_dir import StateDir

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30
_POLL, _LONGEST_POLL = 0.005, 1
# How long a worker may outlive its container, and a probe or a stop may wait for a worker.
_WIND_UP, _ANSWER_WAIT = 5, 0.5


class SleepKeeper:
    def __init__(self, services: Services, folder: StateDir, plan: Plan) -> None:
        assert plan.container.sleep
        self._services, self._folder = services, folder
        self._plan, self._sleep = plan, plan.container.sleep
        self._is_leaving = False

    async def keep(
        self,
        exited: asyncio.Event,
        settle: Callable[[], Awaitable[None]],
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        """`settle` recovers the container if its worker has died."""
        for delay in tasks.backoff(_FIRST_PAUSE, _LONGEST_PAUSE):
            try:
                # A new worker would pass for a dead one that owes the container a wake.
                if not (sleep_calls.has_worker(self._folder) or self._is_owed_a_wake()):
                    await self._services.detached_worker("sleep", self._folder)
                await self._watch(exited, flush)
            except (WorkerLost, OSError, asyncio.TimeoutError) as error:
                if not exited.is_set() and not self._is_leaving:
                    log.warning("%s: sleep worker: %s", self._folder.container_id[:12], error)
            await self._end_worker()
            await settle()
            self._show(False)
            if await tasks.within(delay, exited) or self._is_leaving:
                self._show(None)
                return

    def _show(self, is_asleep: bool | None) -> None:
        container = self._plan.container
        self._services.reporter.conditions.note_sleep(container.pod, container.name, is_asleep)

    def _is_owed_a_wake(self) -> bool:
        return Undo.WAKE in self._folder.read_state().undo

    async def _end_worker(self) -> None:
        """A process that dies closes its socket before it loses its lock."""
        for delay in tasks.backoff(_POLL, _LONGEST_POLL):
            self._services.processes.kill(self._folder, ("sleep",))
            if not sleep_calls.has_worker(self._folder):
                return
            await asyncio.sleep(delay)

    async def _watch(self, exited: asyncio.Event, flush: Callable[[], Awaitable[None]]) -> None:
        async with self._calling(SleepCall.WATCH) as statuses:
            freed, before, limit = 0, tasks.now(), float("inf")
            while tasks.now() < limit:
                status, now = await asyncio.wait_for(statuses(), workers.SILENCE), tasks.now()
                COUNTERS.totals.gpu_seconds_freed += freed * (now - before)
                self._is_leaving |= status.is_leaving
                freed, before = status.freed_gpus, now
                limit = min(limit, now + _WIND_UP) if exited.is_set() else limit
                self._show(self._folder.read_state().phase is Phase.ASLEEP)
                await flush()

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """Inside, the container is awake. Without a worker it is so anyway, or is recovered."""
        async with self._answered(SleepCall.WAKE, None):
            yield

    async def leave(self) -> None:
        """Its processes run, so they can be stopped as they are."""
        self._is_leaving = True
        # A full disk or a stopped worker must not hold up the stop.
        with suppress(OSError):
            await asyncio.to_thread(self._folder.set, is_stopping=True)
        async with self._answered(SleepCall.LEAVE, _ANSWER_WAIT):
            pass

    async def exec_sync(self, send: Send, request: cri.ExecSyncRequest) -> bytes:
        """For a command in any container of the pod."""
        command, is_own = tuple(request.cmd), request.container_id == self._folder.container_id
        written = self._sleep.commands if is_own else self._sleep.nearby
        # The kubelet gives every probe a timeout, and no hook.
        if request.timeout and any(pause.is_form_of(command, form) for form in written):
            async with self._answered(SleepCall.PROBE, _ANSWER_WAIT) as status:
                is_ours = is_own or self._names_a_port(command)
                return (
                    pause.answer(True)
                    if is_ours and status and not status.is_awake
                    else await send()
                )
        is_pre_stop = pause.is_form_of(command, self._plan.liveness.pre_stop_command)
        if is_own and is_pre_stop and not request.timeout:
            await self.leave()
        if not is_own or self._is_leaving:
            return await send()
        async with self.awake():
            return await send()

    def _names_a_port(self, command: tuple[str, ...]) -> bool:
        """A sidecar's probe that calls the container would wake it."""
        return bool(
            {*map(int, re.findall(r"\b\d{1,5}\b", " ".join(command)))} & {*self._sleep.ports}
        )

    @asynccontextmanager
    async def _answered(
        self, call: SleepCall, seconds: float | None
    ) -> AsyncIterator[SleepStatus | None]:
        async with AsyncExitStack() as stack:
            status = None
            with suppress(OSError, asyncio.TimeoutError):
                statuses = await stack.enter_async_context(self._calling(call))
                status = await asyncio.wait_for(statuses(), seconds)
            yield status

    @asynccontextmanager
    async def _calling(
        self, call: SleepCall
    ) -> AsyncIterator[Callable[[], Awaitable[SleepStatus]]]:
        reader, writer = await asyncio.open_unix_connection(sock=sleep_calls.connect(self._folder))

        async def status() -> SleepStatus:
            found: SleepStatus = channel.decode(await reader.readline(), SleepStatus)
            return found

        try:
            writer.write(channel.encode(call))
            yield status
        finally:
            writer.close()
