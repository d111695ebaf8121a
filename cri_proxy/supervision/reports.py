"""Takes outcomes from a container's state record to the reporter, each of them once."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

from warmpod.api.errors import printable
from warmpod.api.events import Outcome
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.lifecycle.state import ContainerState, Report, replace
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile

log = logging.getLogger(__name__)

_MAX_LOG = 8000
_LOCK_WAIT, _LOCK_PAUSE = 2, 0.005
_STEP_LINE = re.compile(r"^step .*\n", re.MULTILINE)


class Reports:
    def __init__(
        self,
        reporter: Reporter,
        folder: StateDir,
        record: CreateRecord,
        weigh: Callable[[Report], Awaitable[Outcome]],
    ) -> None:
        """`weigh` acts on an outcome before anyone hears of it, and may add to its text."""
        self._reporter, self._folder, self._record, self._weigh = reporter, folder, record, weigh
        self._changes: list[Callable[[ContainerState], ContainerState]] = []
        self._taken: set[int] = set()
        # Those that could not be written, with /run full or a worker stopped inside the lock.
        self._unwritten: list[Report] = []
        self._posting: list[asyncio.Task[None]] = []
        self._flushing = asyncio.Lock()

    def record(self, change: Callable[[ContainerState], ContainerState]) -> None:
        """It never waits: the proxy serves every pod. If a worker has the lock, `flush` waits."""
        self._changes.append(change)
        if not self._write_changes():
            tasks.spawn("writing a state record", self._keep_writing())

    def _write_changes(self, is_last_try: bool = False) -> bool:
        while self._changes:
            try:
                self._folder.update(self._changes[0], patience=0)
            except OSError as error:
                if isinstance(error, BlockingIOError) and not is_last_try:
                    return False
                log.warning("%s could not be written: %s", self._folder.state, error)
                before = self._folder.read_state()
                self._unwritten += self._changes[0](before).reports[len(before.reports) :]
            except BaseException:
                del self._changes[0]
                raise
            del self._changes[0]
        return True

    async def _keep_writing(self) -> None:
        deadline = tasks.now() + _LOCK_WAIT
        while True:
            if self._write_changes(is_last_try=tasks.now() > deadline):
                return
            await asyncio.sleep(_LOCK_PAUSE)

    async def flush(self) -> None:
        async with self._flushing:
            await self._keep_writing()
            waiting, self._unwritten = [*self._folder.read_state().reports, *self._unwritten], []
            for report in waiting:
                if report.time_ns not in self._taken:
                    self._taken.add(report.time_ns)
                    await self._send(report)

    async def posted(self) -> None:
        """The directory may be removed after this."""
        await asyncio.gather(*self._posting)
        await self._keep_writing()

    def log_complaints(self) -> None:
        with suppress(FileNotFoundError):
            if text := _STEP_LINE.sub("", atomicfile.read_text(self._folder.log))[-_MAX_LOG:]:
                lines = "\n".join(map(printable, text.splitlines()))
                log.warning("%s: the wrapper said:\n%s", printable(str(self._record.pod)), lines)

    async def _send(self, report: Report) -> None:
        outcome = report.outcome
        with failing_open("weighing an outcome"):
            outcome = await self._weigh(report)
        record, created = self._record, 0.0
        with suppress(OSError):
            created = os.stat(self._folder.create_record).st_mtime
        posting = self._reporter.report(record.pod, record.name, outcome, report.time_ns, created)
        # It stays in the record until it is posted, for the next proxy to post if this one dies.
        posting.add_done_callback(lambda _: self._strike_off(report))
        self._posting = [*(task for task in self._posting if not task.done()), posting]

    def _strike_off(self, report: Report) -> None:
        def without(now: ContainerState) -> ContainerState:
            return replace(now, reports=tuple(r for r in now.reports if r != report))

        if os.path.exists(self._folder.state):
            self.record(without)
