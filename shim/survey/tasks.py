"""The state and settings of processes and their threads."""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress

from warmpod.api.errors import printable
from warmpod.linux import atomicfile, cgroups, procfs, syscalls
from warmpod.shim.survey import known
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding, ThreadSettings

_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "pid_for_children", "time", "user", "uts")
_KCMP = {2: "descriptors", 3: "working directory"}
_IOPRIO_PROCESS, _IOPRIO_CLASS_SHIFT = 1, 13
_SCHED_DEADLINE = 6


def stopped(pids: list[int]) -> Iterator[Finding]:
    """Under cgroup v1, CRIU hangs on such a process, and leaves the container frozen."""
    for pid in pids:
        with suppress(*procfs.GONE, KeyError):
            status = procfs.status(pid)
            pending = int(status["SigPnd"], 16) | int(status["ShdPnd"], 16)
            # Once it is frozen, only the place where it waits shows that it had been stopped.
            is_waiting = atomicfile.read_text(f"/proc/{pid}/wchan") == "do_signal_stop"
            if is_waiting or status["State"][0] in "Tt" or pending >> (signal.SIGSTOP - 1) & 1:
                yield finding("task", f"{procfs.named(pid)} is stopped.")
            elif int(status["TracerPid"]):
                yield finding("task", f"{procfs.named(pid)} is being traced.")


def survey(pids: dict[int, int]) -> Iterator[Finding | ThreadSettings]:
    init = next(iter(pids.values()))
    yield from stopped(list(pids.values()))
    # A restored thread inherits from the same parent as a cold one: containerd's shim.
    status = procfs.status(init)
    parent, depth = int(status["PPid"]), len(status["NSpid"].split()) - 1
    usual, allowed = _files(parent), cgroups.cpus(init)
    unpinned = (allowed, allowed & os.sched_getaffinity(parent))
    for inner, pid in pids.items():
        threads = procfs.threads(pid)
        if not procfs.is_alive(pid):
            if len(threads) > 1:
                yield finding("task", f"the main thread of {procfs.named(pid)} has exited.")
            continue
        with suppress(*procfs.GONE):
            yield from _process(pid, init)
        for tid in threads:
            with suppress(*procfs.GONE, KeyError):
                yield from _thread(pid, tid)
                cpus, priority = os.sched_getaffinity(tid), _io_priority(tid)
                chosen = (
                    () if cpus in unpinned else tuple(sorted(cpus)),
                    None if priority == _io_priority(parent) else priority,
                    {name: text for name, text in _files(tid).items() if text != usual.get(name)},
                )
                if chosen != ((), None, {}):
                    number = int(procfs.status(tid)["NSpid"].split()[depth])
                    yield ThreadSettings(inner, number, *chosen)


def _process(pid: int, init: int) -> Iterator[Finding]:
    for kind in _NAMESPACES:
        own, first = (f"/proc/{some}/ns/{kind}" for some in (pid, init))
        # A PID namespace that has no process yet has no link either.
        if os.path.exists(first) and not (os.path.exists(own) and os.path.samefile(own, first)):
            if procfs.is_alive(pid) and os.path.exists(f"/proc/{pid}/ns/mnt"):
                yield finding("task", f"{procfs.named(pid)} has a {kind} namespace of its own.")
            return
    with open(f"/proc/{pid}/numa_maps", "rb", buffering=0) as file:
        # Each row costs a walk of a mapping's pages. The first one shows the process's own policy.
        policy = b"".join(file.read(64).split()[1:2]).decode()
    if policy not in ("default", ""):
        what = f"{procfs.named(pid)} loses its NUMA policy, {printable(policy)}."
        yield finding("numa-policy", what)


def _thread(pid: int, tid: int) -> Iterator[Finding]:
    if os.sched_getscheduler(tid) & ~os.SCHED_RESET_ON_FORK == _SCHED_DEADLINE:
        yield finding("task", f"a thread of {procfs.named(pid)} uses SCHED_DEADLINE.")
    for kind, name in _KCMP.items():
        # A thread that is exiting has given up both, and its root directory with them.
        if syscalls.numbered("kcmp", pid, tid, kind, 0, 0) and os.readlink(f"/proc/{tid}/root"):
            yield finding("task", f"a thread of {procfs.named(pid)} has its own {name}.")


def _io_priority(tid: int) -> int:
    """Without a class it follows the nice value, and kernels report that in different ways."""
    priority = syscalls.numbered("ioprio_get", _IOPRIO_PROCESS, tid)
    return priority if priority >> _IOPRIO_CLASS_SHIFT else 0


def _files(tid: int) -> dict[str, str]:
    found = {}
    for name in known.THREAD_FILES:
        with suppress(FileNotFoundError):
            found[name] = atomicfile.read_text(f"/proc/{tid}/{name}").strip()
    return {name: text for name, text in found.items() if text}
