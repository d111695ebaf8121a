"""Threads for the restore path, where importing concurrent.futures would cost too much."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Background(Generic[R]):
    """Start `work` now; `result` waits for it, and raises what it raised."""

    def __init__(self, work: Callable[[], R]) -> None:
        self._value: list[R] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    @property
    def thread_id(self) -> int | None:
        return self._thread.native_id

    def _run(self, work: Callable[[], R]) -> None:
        try:
            self._value.append(work())
        except Exception as error:  # noqa: BLE001 - raised again by result()
            self._error = error

    def result(self) -> R:
        self._thread.join()
        if self._error:
            raise self._error
        return self._value[0]


def cores() -> int:
    return len(os.sched_getaffinity(0))


def each(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Call `work` on every item, and return the results in the items' order."""
    queue = iter(range(len(items)))
    workers = [
        Background(lambda: {index: work(items[index]) for index in queue})
        for _ in range(min(threads, len(items)))
    ]
    done = {index: value for worker in workers for index, value in worker.result().items()}
    return [done[index] for index in range(len(items))]
