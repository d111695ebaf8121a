"""Keeps the resident CUDA helper alive, so that no GPU pod waits for Python to start."""

import asyncio

from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.gpu.client import resident_command


class GpuHelper:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._task: asyncio.Task[None] | None = None

    def ensure(self) -> None:
        """It exits where there is no driver, so it is started again for each GPU pod."""
        if self._settings.gpu.resident_helper and (self._task is None or self._task.done()):
            self._task = tasks.spawn("the CUDA helper", self._run())

    async def _run(self) -> None:
        command = resident_command(self._settings)
        helper = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, start_new_session=True
        )
        await helper.wait()
