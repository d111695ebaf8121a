"""What follows every operation: whatever a worker has left undone is finished."""

import asyncio
import logging
from collections.abc import Callable

from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.supervision.context import LONGEST_PAUSE, POLL, Context
from warmpod.cri_proxy.supervision.pause import PauseCover
from warmpod.cri_proxy.supervision.workers import WorkerLost
from warmpod.lifecycle import sleep_calls
from warmpod.lifecycle.state import Undo

log = logging.getLogger(__name__)


class Recovery:
    def __init__(
        self, context: Context, cover: PauseCover, is_capturing: Callable[[], bool]
    ) -> None:
        self._context, self._cover, self._is_capturing = context, cover, is_capturing
        self._recovering = asyncio.Lock()
        self._releasing = asyncio.Lock()

    def is_owed(self) -> bool:
        folder = self._context.folder
        state = folder.read_state()
        is_unpaid = state.loan is not None and not self._is_capturing()
        return bool(state.undo or is_unpaid) and not (
            Undo.WAKE in state.undo and sleep_calls.has_worker(folder)
        )

    async def settle(self) -> None:
        """Carry out the undo records, for as long as that takes, and report what there is."""
        with failing_open("recovering a container"):
            async with self._recovering:
                await self._insist("recover", self.is_owed)
            if not self._is_capturing():
                self._cover.resume()
        with failing_open("reporting on a container"):
            await self._context.reports.flush()

    async def release(self) -> None:
        """A workload that uses the control directory waits for us even if it starts cold."""
        context = self._context

        def is_waiting() -> bool:
            if not (context.plan and context.plan.container.control_dir) or self._is_capturing():
                return False
            return not context.folder.read_state().is_released

        async with self._releasing:
            await self._insist("release", is_waiting)

    async def _insist(self, command: str, is_needed: Callable[[], bool]) -> None:
        context = self._context
        for pause in tasks.backoff(POLL, LONGEST_PAUSE):
            if not is_needed():
                return
            try:
                with await context.services.worker(command, context.folder) as worker:
                    await worker.result(is_open_ended=command == "release")
                return
            except (WorkerLost, OSError) as error:
                log.warning("%s: %s; trying again", context.folder.container_id[:12], error)
            if await tasks.within(pause, context.exited):
                return
