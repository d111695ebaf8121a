"""Write the runtime wrappers again if they go missing while containers depend on them.

containerd runs a container's wrapper for every exec, kill and delete, by the path that it had at
the start.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from warmpod.api.settings import Settings
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.forward import RUNTIME, Call, Hook, failing_open

log = logging.getLogger(__name__)

# Each of these requests begins with a container's id.
_CALLS = ("Exec", "ExecSync", "StopContainer")
_LOOK_EVERY = 2
_DISK_WAIT = 0.25


@dataclass
class Wrappers:
    settings: Settings
    install: Callable[[Settings], None]
    containers: Collection[str]
    _looking: "asyncio.Future[None] | None" = None

    def before(self, hooks: dict[str, Hook]) -> dict[str, Hook]:
        methods = (RUNTIME + name for name in _CALLS)
        return hooks | {name: partial(self._first, hooks.get(name, Call.send)) for name in methods}

    async def _first(self, hook: Hook, call: Call) -> bytes:
        with failing_open("looking for the runtime wrappers"):
            if cri.StartContainerRequest.FromString(call.request).container_id in self.containers:
                await self._ensure()
        return await hook(call)

    async def forever(self) -> None:
        """For a container that exits by itself, which containerd must then delete."""
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if self.containers:
                await self._ensure()

    async def _ensure(self) -> None:
        """One thread at a time, because the disk may hang."""
        if self._looking is None or self._looking.done():
            self._looking = asyncio.ensure_future(asyncio.to_thread(self._replace_missing))
        await asyncio.wait([self._looking], timeout=_DISK_WAIT)

    def _replace_missing(self) -> None:
        if not all(map(os.path.exists, map(self.settings.wrapper_for, self.settings.runtimes))):
            with failing_open("writing the runtime wrappers"):
                self.install(self.settings)
                log.warning("the runtime wrappers were missing, and have been written again")
