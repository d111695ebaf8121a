"""Watches a restored container for a while, to find out whether its snapshot works."""

import asyncio
import logging
from collections.abc import Callable

from warmpod.api.events import Outcome
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.supervision.services import Services
from warmpod.cri_proxy.supervision.workers import WorkerLost
from warmpod.lifecycle import messages
from warmpod.lifecycle.plan import RestorePlan
from warmpod.lifecycle.state_dir import StateDir

log = logging.getLogger(__name__)

# A restored container has as long as the cold start took, and this much more, to get ready.
GRACE = 20
# One that exits within this time of getting ready counts against the snapshot.
PERIOD = 30
_TRIES = 3
_NICENESS = 15


class HealthWatch:
    def __init__(
        self,
        services: Services,
        folder: StateDir,
        plan: RestorePlan,
        report: Callable[[Outcome], object],
    ) -> None:
        self._services, self._folder, self._plan, self._report = services, folder, plan, report
        self.checked, self._over = asyncio.Event(), asyncio.Event()
        # Whether the kubelet has asked for the container's end, or may have.
        self.is_stopping = False
        self._failure, self._was_ready = "", False

    async def run(self, init: int, exited: asyncio.Event, on_checked: Callable[[], None]) -> None:
        began = tasks.now()
        try:
            try:
                await self._check(init, exited)
            finally:
                on_checked()
                self.checked.set()
            if not self._failure and await tasks.within(PERIOD, exited):
                self._failure = (
                    f"the container exited {tasks.now() - began:.0f} s after its restore"
                )
            await self._judge(exited)
        finally:
            self._over.set()

    async def restarted(self) -> None:
        """Only now is it plain that the container was not meant to end."""
        await tasks.within(5, self._over)
        if self._over.is_set():
            await self._blame()

    async def _check(self, init: int, exited: asyncio.Event) -> None:
        probe, limit = self._plan.container.health_check, self._plan.cold_start_seconds + GRACE
        if not init:
            self._failure = "the container exited at once"
        elif probe is None:
            self._was_ready = True
        else:
            job = messages.HealthCheck(probe, init, limit)
            for _ in range(_TRIES):
                if (done := await self._ask(job)) is not None:
                    self._failure, self._was_ready = done.detail, done.reason is None
                if done or exited.is_set():
                    return

    async def _ask(self, job: messages.HealthCheck) -> messages.Done | None:
        """None if the check itself failed, which says nothing for or against the container."""
        try:
            with await self._services.worker("health", self._folder, job) as worker:
                # It starts just as the container takes its first requests, and is in no hurry.
                self._services.processes.lower_priority(worker.pid, _NICENESS)
                return await worker.result()
        except (WorkerLost, OSError) as error:
            log.warning("%s: a health check failed: %s", self._folder.container_id[:12], error)
            return None

    async def _judge(self, exited: asyncio.Event) -> None:
        if not self._failure:
            if self._was_ready:
                await self._services.scores.stayed_healthy(self._plan)
        elif self.is_stopping:
            return
        elif await tasks.within(1, exited) and await self._has_succeeded():
            # A job may end at any time. One that never got ready counts if it is restarted.
            self._failure = "" if self._was_ready else self._failure
        else:
            await self._blame()

    async def _has_succeeded(self) -> bool:
        return await self._services.containerd.exit_code(self._folder.container_id) == 0

    async def _blame(self) -> None:
        failure, self._failure = self._failure, ""
        scores = self._services.scores
        if failure and (outcome := await scores.failed(self._plan, failure, self._was_ready)):
            self._report(outcome)
