"""The open files of a process, other than its sockets."""

import os
import re
import select
import stat
from collections.abc import Iterator
from typing import NamedTuple

from warmpod.api.errors import quoted
from warmpod.api.units import format_size
from warmpod.linux import atomicfile, procfs, syscalls
from warmpod.shim.survey import known
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

_ANONYMOUS = "anon_inode:"
_NAMESPACE = re.compile(r"(cgroup|ipc|mnt|net|pid|user|uts):\[\d+\]")
_OF_A_THREAD = re.compile(r"/proc/(\d+)/task/(?!\1(/|$))\d+")
_MAGIC = {b"SQLite format 3\0": "SQLite", b"\x89HDF\r\n\x1a\n": "HDF5"}
_SQLITE_NAME = re.compile(r"\.(db3?|sqlite3?)$")
_HEAD = 16
# CRIU makes an eventfd with the call that takes its counter, in 32 bits.
_LARGEST_COUNT = 0xFFFFFFFF


class HeldDescriptor(NamedTuple):
    # The process, as the container numbers it and as the node does.
    inner: int
    pid: int
    fd: int
    # As the container sees it.
    path: str

    @property
    def holder(self) -> str:
        return procfs.named(self.pid)


def listed(pids: dict[int, int]) -> Iterator[HeldDescriptor]:
    for inner, pid in pids.items():
        for fd, path in procfs.descriptors(pid).items():
            yield HeldDescriptor(inner, pid, fd, path)


def has_input(fd: int) -> bool:
    waiting = select.poll()
    waiting.register(fd, select.POLLIN)
    return any(events & select.POLLIN for _, events in waiting.poll(0))


def survey(held: HeldDescriptor, mount_ids: set[int]) -> Iterator[Finding]:
    """Raises OSError if the descriptor has been closed."""
    rows = atomicfile.read_text(f"/proc/{held.pid}/fdinfo/{held.fd}").splitlines()
    info = {name: value.strip() for name, _, value in (row.partition(":") for row in rows)}
    if held.path.startswith(_ANONYMOUS):
        yield from _anonymous(held, info)
        return
    status, flags = os.stat(f"/proc/{held.pid}/fd/{held.fd}"), int(info["flags"], 8)
    if obstacle := _obstacle(held.path, status, flags, int(info["mnt_id"]) in mount_ids):
        yield finding("descriptor", f"{held.holder} holds {quoted(held.path)}, {obstacle}.")
    elif library := _remembering_library(held, status, flags):
        what = f"{held.holder} has the {library} file {quoted(held.path)} open for writing"
        yield finding("file-identity", f"{what}, and a restored pod could lose what it writes.")


def _anonymous(held: HeldDescriptor, info: dict[str, str]) -> Iterator[Finding]:
    name = held.path.removeprefix(_ANONYMOUS)
    if name not in known.ANONYMOUS_FILES:
        what = f"{held.holder} holds a {quoted(name.strip('[]'))} descriptor"
        yield finding("descriptor", f"{what}, which CRIU cannot save.")
    elif info.get("eventfd-semaphore") == "1":
        yield finding("unknown-state", f"{held.holder} holds an eventfd with EFD_SEMAPHORE.")
    elif int(info.get("eventfd-count", "0"), 16) > _LARGEST_COUNT:
        yield finding("unknown-state", f"{held.holder} holds an eventfd with a count over 32 bits.")
    elif name == "inotify":
        with syscalls.closing(syscalls.take_descriptor(held.pid, held.fd)) as fd:
            if has_input(fd):
                yield finding(
                    "lost-data", f"{held.holder} has inotify events that it has not read."
                )


def _obstacle(path: str, status: os.stat_result, flags: int, is_mounted: bool) -> str:
    mode = status.st_mode
    if stat.S_ISFIFO(mode):
        return "a pipe in packet mode" if flags & os.O_DIRECT else ""
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        is_known = stat.S_ISCHR(mode) and os.major(status.st_rdev) in known.DEVICES
        return "" if is_known else "a device that CRIU cannot save"
    if path.startswith("/memfd:") or _NAMESPACE.fullmatch(path):
        return ""
    if not is_mounted:
        return "a message queue, or another file on none of the container's mounts"
    if _OF_A_THREAD.match(path):
        return "which CRIU would open before it has restored that thread"
    if not status.st_nlink and status.st_blocks * 512 > known.LARGEST_DELETED_FILE:
        return f"a deleted file of more than {format_size(known.LARGEST_DELETED_FILE)}"
    return ""


def _remembering_library(held: HeldDescriptor, status: os.stat_result, flags: int) -> str:
    """A log is not read, because that would make it an input of the snapshot."""
    is_updated = flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR
    is_named = status.st_nlink and not held.path.startswith(("/proc/", "/sys/"))
    if not (is_updated and is_named and stat.S_ISREG(status.st_mode)):
        return ""
    # SQLite writes its header with the first table, and an encrypted database shows none.
    if held.path.endswith("-wal") or (not status.st_size and _SQLITE_NAME.search(held.path)):
        return "SQLite"
    if flags & os.O_DIRECT:
        return ""
    with syscalls.closing(syscalls.take_descriptor(held.pid, held.fd)) as fd:
        head = os.pread(fd, _HEAD, 0)
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), "")
