"""Set again, in restored processes that are still stopped, the settings that CRIU drops."""

import os
import socket

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.linux import cgroups, procfs, syscalls
from warmpod.snapshot.manifest import Repairs, ThreadSettings

_IOPRIO_PROCESS = 1
# The kernel prints the filter in hexadecimal, and reads a number as C would.
_PREFIXES = {"coredump_filter": "0x", "timerslack_ns": ""}


def apply(repairs: Repairs, pids: dict[int, int]) -> None:
    try:
        if repairs.threads:
            _threads(repairs, pids)
        for option in repairs.socket_options:
            with socket.socket(
                fileno=syscalls.take_descriptor(pids[option.pid], option.fd)
            ) as line:
                line.setsockopt(option.level, option.number, option.value)
    except OSError as error:
        detail = f"a thread's setting or a socket's option could not be set again: {error}"
        raise SnapshotError(Reason.RESTORE_FAILED, detail) from None


def moved(pinned: tuple[int, ...], before: tuple[int, ...], now: list[int]) -> set[int]:
    """A container with other CPUs pins each thread to those at the same places in its own set."""
    if set(before) <= set(now):
        return set(pinned)
    return {now[place % len(now)] for place, cpu in enumerate(before) if cpu in pinned} or set(now)


def _threads(repairs: Repairs, pids: dict[int, int]) -> None:
    allowed = sorted(cgroups.cpus(next(iter(pids.values()))))
    tids = {
        int(procfs.status(tid)["NSpid"].split()[-1]): tid
        for inner in {thread.pid for thread in repairs.threads}
        for tid in procfs.threads(pids[inner])
    }
    for thread in repairs.threads:
        if thread.cpus:
            os.sched_setaffinity(tids[thread.tid], moved(thread.cpus, repairs.cpus, allowed))
        _settings(thread, tids[thread.tid])


def _settings(thread: ThreadSettings, tid: int) -> None:
    if thread.io_priority is not None:
        syscalls.numbered("ioprio_set", _IOPRIO_PROCESS, tid, thread.io_priority)
    for name in _PREFIXES.keys() & thread.files.keys():
        with open(f"/proc/{tid}/{name}", "w") as file:
            file.write(_PREFIXES[name] + thread.files[name])
