"""Work that goes on after the call that began it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from warmpod.cri_proxy.forward import failing_open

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
    # A task that is cancelled before it begins never reaches its `await`.
    task.add_done_callback(lambda _: work.close())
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


def now() -> float:
    """The monotonic clock, by way of the event loop, whose time the tests control."""
    return asyncio.get_running_loop().time()


async def within(seconds: float, event: asyncio.Event) -> bool:
    """Whether the event was set in time."""
    if not event.is_set():
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


async def readable(fd: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


async def retrying(call: Callable[[], Awaitable[T]], pauses: Sequence[float]) -> T:
    """Try again after each pause. Raises the last try's error."""
    for pause in pauses:
        with suppress(Exception):
            return await call()
        await asyncio.sleep(pause)
    return await call()


def backoff(first: float, longest: float) -> Iterator[float]:
    while True:
        yield first
        first = min(2 * first, longest)
