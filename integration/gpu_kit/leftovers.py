"""End every process that a stage has started.

A PID namespace would do that, but NVML names processes by the pids of the first namespace.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from warmpod.linux import syscalls

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE = 6


def adopt_orphans():
    syscalls.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants():
    children = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(entry.name))
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found += children.pop(pid, [])
    return found


def end_all(thaw=lambda: None):
    """Returns the pids that would not die, as one inside a hung driver does not."""
    deadline = time.monotonic() + _PATIENCE
    while (pids := descendants()) and time.monotonic() < deadline:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        thaw()
        time.sleep(0.02)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    return pids
