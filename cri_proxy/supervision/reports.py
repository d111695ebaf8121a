"""Takes outcomes from a container's state record to the reporter, each of them once."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

from warmpod.api.errors import printable
from warmpod.api.events import Outcome
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.lifecycle.state import ContainerState, Report, replace
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile

log = logging.getLogger(__name__)

_MAX_LOG = 8000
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
        self._taken: set[int] = set()
        # Those that could not be written, with /run full or a worker stopped inside the lock.
        self._unwritten: list[Report] = []
        self._posting: list[asyncio.Task[None]] = []
        self._flushing = asyncio.Lock()

    def record(self, change: Callable[[ContainerState], ContainerState]) -> None:
        try:
            self._folder.update(change)
        except OSError as error:
            log.warning("%s could not be written: %s", self._folder.state, error)
            before = self._folder.read_state()
            self._unwritten += change(before).reports[len(before.reports) :]

    async def flush(self) -> None:
        async with self._flushing:
            waiting, self._unwritten = [*self._folder.read_state().reports, *self._unwritten], []
            for report in waiting:
                if report.time_ns not in self._taken:
                    self._taken.add(report.time_ns)
                    await self._send(report)

    async def posted(self) -> None:
        """The directory may be removed after this."""
        await asyncio.gather(*self._posting)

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

        with suppress(OSError):
            self._folder.update(without)
