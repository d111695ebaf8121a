"""Set again, in restored processes that are still stopped, the settings that CRIU drops."""

import os
import socket
from functools import partial

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.linux import cgroups, procfs, syscalls
from warmpod.linux.parallel import Background
from warmpod.snapshot.manifest import Repairs, SocketOwner, ThreadSettings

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


def socket_owners(repairs: Repairs, pids: dict[int, int]) -> dict[int, tuple[int, int]]:
    """Give each listener its owner again. Returns those of the other sockets, by inode."""
    connected = {}
    for owner in repairs.socket_owners:
        with socket.socket(fileno=syscalls.take_descriptor(pids[owner.pid], owner.fd)) as line:
            if owner.backlog is not None:
                Background(partial(_listen_as, line, owner)).result()
            else:
                connected[os.fstat(line.fileno()).st_ino] = owner.uid, owner.gid
    return connected


def _listen_as(line: socket.socket, owner: SocketOwner) -> None:
    """`listen` notes the caller's credentials. The raw calls change those of this thread alone."""
    syscalls.numbered("setresgid", -1, owner.gid, -1)
    syscalls.numbered("setresuid", -1, owner.uid, -1)
    line.listen(owner.backlog or 0)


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
