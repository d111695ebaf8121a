"""Lets a few restores run at a time. More would only share the same disk and cores."""

import asyncio
from collections.abc import Callable

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_duration

# A turn ends by itself after twice the time that its restore should take, and this much more.
_SLACK = 1


class RestoreQueue:
    def __init__(self, concurrency: int, length: int) -> None:
        self._turns, self._length, self._waiting = asyncio.Semaphore(concurrency), length, 0

    async def turn(self, expected: float, patience: float) -> Callable[[], None]:
        """Returns what ends the turn. A restore that hangs goes on, but holds nobody up."""
        if not self._turns.locked():
            await self._turns.acquire()
        elif self._waiting >= self._length:
            raise SnapshotError(Reason.NODE_BUSY, f"{self._waiting} restores are waiting already")
        else:
            await self._wait(patience)
        is_over = False

        def end() -> None:
            nonlocal is_over
            if not is_over:
                is_over = True
                timer.cancel()
                self._turns.release()

        timer = asyncio.get_running_loop().call_later(2 * expected + _SLACK, end)
        return end

    async def _wait(self, patience: float) -> None:
        self._waiting += 1
        try:
            await asyncio.wait_for(self._turns.acquire(), patience)
        except asyncio.TimeoutError:
            detail = f"other restores were still running after {format_duration(patience)}"
            raise SnapshotError(Reason.NODE_BUSY, detail) from None
        finally:
            self._waiting -= 1
