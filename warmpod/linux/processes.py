"""What /proc says of a container's processes."""

import os
import select
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.linux import atomicfile
from warmpod.linux.procfs import GONE, open_paths, status, threads
from warmpod.linux.syscalls import closing

DELETED = " (deleted)"
# Parts of the names of the kernel functions in which a server waits for a connection.
_INPUT_WAITS = ("accept", "poll", "select")


class OpenFile(NamedTuple):
    # As the container sees it.
    path: str
    status: os.stat_result
    writable: bool
    appends: bool
    mapped: bool


def tree(init: int) -> list[int]:
    """The processes that CRIU saves. Parents come before their children."""
    found = [init]
    for pid in found:
        with suppress(*GONE):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(*GONE):
                    children = atomicfile.read_bytes(f"/proc/{pid}/task/{thread}/children")
                    found.extend(map(int, children.split()))
    return found


def on_node() -> dict[int, str]:
    """The name of each process that is in no container. A pod's process can take any name."""
    found = {}
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc")))):
        # A process may exit at any time, and a sandbox may hide its init even from root.
        with suppress(*GONE, PermissionError):
            if os.path.samefile(namespace(pid, "pid"), "/proc/self/ns/pid"):
                found[pid] = atomicfile.read_text(f"/proc/{pid}/comm").strip()
    return found


def by_inner_pid(init: int) -> dict[int, int]:
    """Map each pid in the container's own namespace to the node's, parents first."""
    depth = len(status(init)["NSpid"].split()) - 1
    numbers = {pid: status(pid).get("NSpid", "").split() for pid in tree(init)}
    return {int(found[depth]): pid for pid, found in numbers.items() if found}


def cpu_seconds(pids: list[int]) -> float:
    """With that of the children that they have waited for."""
    ticks = 0
    for pid in pids:
        with suppress(*GONE):
            fields = atomicfile.read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


class IdleTimer:
    """A process tree is idle while it uses under 5% of a CPU, over at least `window` seconds."""

    def __init__(self, init: int, window: float) -> None:
        self._init, self._window = init, window
        # When it was last seen to be busy, and its CPU time by then.
        self._busy: tuple[float, float] | None = None

    def restart(self) -> None:
        self._busy = None

    def seconds(self) -> float:
        now, used = time.monotonic(), cpu_seconds(tree(self._init))
        since, before = self._busy or (now, used)
        is_busy = abs(used - before) > 0.05 * max(now - since, self._window)
        self._busy = (now, used) if is_busy else (since, before)
        return now - self._busy[0]


def activity(pid: int) -> object:
    """A value that changes whenever a process of the tree computes, or wakes up."""
    pids = tree(pid)
    return cpu_seconds(pids), [status(pid).get("voluntary_ctxt_switches") for pid in pids]


def waits_for_input(pids: list[int]) -> bool:
    """Whether a thread is in accept, poll, select or epoll. True if the kernel does not say."""
    places = []
    for pid in pids:
        for thread in threads(pid):
            with suppress(*GONE):
                places.append(atomicfile.read_text(f"/proc/{thread}/wchan"))
    return not places or any(word in place for place in places for word in _INPUT_WAITS)


def socket_inodes(pids: list[int]) -> set[int]:
    paths = (path for pid in pids for path in open_paths(pid))
    return {int(path[len("socket:[") : -1]) for path in paths if path.startswith("socket:[")}


def kill_all(pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def exits_within(pid: int, seconds: float) -> bool:
    with closing(os.pidfd_open(pid)) as handle:
        return bool(select.select([handle], [], [], max(0, seconds))[0])


def root(pid: int) -> int:
    return os.open(f"/proc/{pid}/root", os.O_PATH)


def namespace(pid: int, kind: str) -> str:
    return f"/proc/{pid}/ns/{kind}"


def open_files(pids: list[int]) -> Iterator[OpenFile]:
    """Every regular file that is open or mapped."""
    for pid in pids:
        for table in ("fd", "map_files"):
            with suppress(*GONE):
                for name in os.listdir(f"/proc/{pid}/{table}"):
                    if found := _open_file(pid, table, name):
                        yield found


def _open_file(pid: int, table: str, name: str) -> OpenFile | None:
    link = f"/proc/{pid}/{table}/{name}"
    with suppress(*GONE):
        if stat.S_ISREG((found := os.stat(link)).st_mode):
            # The link's own mode tells how the file was opened.
            writable, mapped = bool(os.lstat(link).st_mode & stat.S_IWUSR), table == "map_files"
            appends = writable and not mapped and _appends(pid, name)
            return OpenFile(os.readlink(link), found, writable, appends, mapped)
    return None


def _appends(pid: int, fd: str) -> bool:
    flags = atomicfile.read_text(f"/proc/{pid}/fdinfo/{fd}").partition("flags:")[2].split()[0]
    return bool(int(flags, 8) & os.O_APPEND)
