"""Work that goes on after the call that began it."""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from warmpod.cri_proxy.forward import failing_open
from warmpod.lifecycle.plan import StateDir

T = TypeVar("T")

# The event loop itself keeps only weak references.
_running: set[asyncio.Task[None]] = set()


def spawn(what: str, work: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
    async def logged() -> None:
        with failing_open(what):
            await work

    task = asyncio.create_task(logged())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


class Once(Generic[T]):
    """Those who want the same thing at the same time share one task, which outlives them."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    async def run(self, name: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(work())
            self._tasks[name].add_done_callback(lambda _: self._tasks.pop(name))
        return await asyncio.shield(self._tasks[name])


async def shim(command: str, folder: StateDir, *arguments: str) -> asyncio.subprocess.Process:
    """In a session of its own: a signal meant for the proxy must not stop a dump half-way."""
    pipe = asyncio.subprocess.PIPE
    argv = [sys.executable, "-I", "-m", "warmpod.shim", command, folder.path, *arguments]
    return await asyncio.create_subprocess_exec(
        *argv, stdin=pipe, stdout=pipe, start_new_session=True
    )


async def settle(folder: StateDir) -> None:
    """Needed only if something was cut short, or a workload waits on its control directory."""
    if not os.path.exists(folder.launch):
        return
    waits = folder.read_plan().container.control_dir and not os.path.exists(folder.released)
    if waits or os.path.exists(folder.paused) or os.path.exists(folder.prepared):
        await (await shim("recover", folder)).wait()
