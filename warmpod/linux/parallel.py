"""Threads for the restore path, where importing concurrent.futures would cost too much."""

import os
import threading
from collections.abc import Callable, Iterable, Sized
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


def each(work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Call `work` on every item, and return the results in the items' order.

    After a failure no more items are begun. It is raised once those that were begun have ended.
    """
    pending, taking = enumerate(items), threading.Lock()
    done: dict[int, R] = {}
    failures: list[Exception] = []

    def take() -> tuple[int, T] | None:
        with taking:
            return None if failures else next(pending, None)

    def drain() -> None:
        try:
            for index, item in iter(take, None):
                done[index] = work(item)
        except Exception as error:  # noqa: BLE001 - the first is raised below
            failures.append(error)

    count = min(threads, len(items)) if isinstance(items, Sized) else threads
    for worker in [Background(drain) for _ in range(count)]:
        worker.result()
    if failures:
        raise failures[0]
    return [done[index] for index in range(len(done))]
