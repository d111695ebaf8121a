"""Lets warmpod's survey know that the program has read a CPU clock, which a restore resets."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from warmpod.guest import warmpod_program as program
    from warmpod.guest.warmpod_imports import Imports
else:
    import warmpod_program as program

_told: set[int] = set()


def watch(imports: Imports) -> None:
    for name in ("process_time", "process_time_ns", "thread_time", "thread_time_ns"):
        program.observe(time, name, _note)
    program.observe(os, "times", _note)
    imports.after["resource"] = lambda module: program.observe(module, "getrusage", _note)


def _note(frame: FrameType, *_: object) -> None:
    if os.getpid() not in _told and not program.is_standard(frame.f_code.co_filename):
        _told.add(os.getpid())
        # The survey watches this file, which is how other programs read those times.
        os.close(os.open("/proc/self/stat", os.O_RDONLY))
