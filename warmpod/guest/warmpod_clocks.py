"""Keeps the CPU clocks from running backwards. The kernel starts them anew at a restore."""

from __future__ import annotations

import _thread
import functools
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from warmpod.guest.warmpod_imports import Imports

_RUSAGE_THREAD = 1
_get_ident = _thread.get_ident
_clocks: list[Continued] = []


class Continued:
    """Stands in for a clock. Like a built-in one, it does not bind, and pickles by its name."""

    def __init__(self, module: Any, name: str, times: int = 0) -> None:
        """The first `times` fields of its result are CPU times. With 0, the result is a number."""
        self._real, self._name, self._times = getattr(module, name), name, times
        functools.update_wrapper(self, self._real)
        self.__module__ = module.__name__
        self._latest: dict[object, Any] = {}
        self._offsets: dict[object, Any] = {}
        setattr(module, name, self)
        _clocks.append(self)

    def __call__(self, *who: Any) -> Any:
        now = self._real(*who)
        is_threads = self._name.startswith("thread") or who == (_RUSAGE_THREAD,)
        key = who, _get_ident() if is_threads else 0
        offset = self._offsets.get(key)
        if offset is not None and self._times:
            summed = (now[at] + offset[at] for at in range(self._times))
            now = type(now)((*summed, *now[self._times :]))
        elif offset is not None:
            now += offset
        # Another thread may read it after the restore, and before `go_on`.
        self._latest[key] = max(now, self._latest.get(key, now))
        return now

    def __reduce__(self) -> str:
        return self._name

    def go_on(self) -> None:
        self._offsets = dict(self._latest)

    def forget(self) -> None:
        self._latest, self._offsets = {}, {}


def _forget() -> None:
    for clock in _clocks:
        clock.forget()


def watch(imports: Imports) -> None:
    for name in ("process_time", "process_time_ns", "thread_time", "thread_time_ns"):
        Continued(time, name)
    Continued(os, "times", 4)
    imports.after["resource"] = lambda module: Continued(module, "getrusage", 2)
    os.register_at_fork(after_in_child=_forget)


def renew() -> None:
    for clock in _clocks:
        clock.go_on()
