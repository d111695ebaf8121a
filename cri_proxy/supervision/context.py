"""What the parts of one container's supervisor share."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from warmpod.api.events import Outcome
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.supervision.reports import Reports
from warmpod.cri_proxy.supervision.services import Services
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import Phase, Report
from warmpod.lifecycle.state_dir import StateDir

# How long a worker of an earlier proxy has to wind up.
ORPHAN_WAIT = 30
POLL, LONGEST_PAUSE = 0.2, 10

Work = Coroutine[Any, Any, object]


class Context:
    def __init__(
        self,
        services: Services,
        folder: StateDir,
        record: CreateRecord,
        weigh: Callable[[Report], Awaitable[Outcome]],
    ) -> None:
        self.services, self.folder, self.record = services, folder, record
        self.plan: Plan | None = None
        self.reports = Reports(services.reporter, folder, record, weigh)
        self.exited = asyncio.Event()
        # Set once what follows the start has been done, or will take long.
        self.followed_up = asyncio.Event()
        self.is_stopping = False
        self._operations: set[asyncio.Task[None]] = set()
        self._watchers: set[asyncio.Task[None]] = set()

    def phase(self) -> Phase:
        return self.folder.read_state().phase

    def end(
        self, phases: tuple[Phase, ...], outcome: Outcome | None, is_timeout: bool = False
    ) -> None:
        """End the operation, if the container is still in one of its phases."""
        if self.phase() in phases:
            self.reports.record(lambda now: now.ended(phases, outcome, is_timeout))

    def operate(self, work: Work) -> asyncio.Task[None]:
        """When the container ends, this is waited for."""
        return _own(self._operations, work)

    def watch(self, work: Work) -> asyncio.Task[None]:
        """When the container ends, this is cancelled."""
        return _own(self._watchers, work)

    async def wind_up(self) -> None:
        self.exited.set()
        for watcher in self._watchers:
            watcher.cancel()
        while pending := self._operations | self._watchers:
            await asyncio.wait(pending)

    async def init(self) -> int:
        """The pid of the container's first process. 0 if it has exited, or never ran."""
        for pause in tasks.backoff(POLL, LONGEST_PAUSE):
            pid = await self.services.containerd.pid(self.folder.container_id)
            if pid is not None:
                return pid
            if await tasks.within(pause, self.exited):
                break
        return 0

    async def outwait(
        self, commands: tuple[str, ...], deadline: float, is_busy: Callable[[], bool] = lambda: True
    ) -> bool:
        """Wait for workers to which there is no channel. True if they had to be killed."""
        processes = self.services.processes
        while is_busy() and processes.has(self.folder, commands):
            if tasks.now() >= deadline:
                processes.kill(self.folder, commands)
                return True
            await asyncio.sleep(POLL)
        return False


def _own(group: set[asyncio.Task[None]], work: Work) -> asyncio.Task[None]:
    task = tasks.spawn("a container's operation", work)
    group.add(task)
    task.add_done_callback(group.discard)
    return task
