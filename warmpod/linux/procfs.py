"""Read /proc for one process. The results are empty if the process has exited."""

import functools
import mmap
import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import quoted
from warmpod.linux import atomicfile

GONE = (FileNotFoundError, ProcessLookupError)
# A page's flags.
PRESENT, SWAPPED, OF_A_FILE, EXCLUSIVE = 0x80, 0x40, 0x20, 0x01
_PAGES_AT_ONCE = 1 << 18


class Mapping(NamedTuple):
    start: int
    end: int
    rights: str
    offset: int
    # As the process sees it. Empty for anonymous memory.
    path: str

    def file_in(self, pid: int) -> str:
        """A path to the mapped file, even if it has been renamed or replaced."""
        return f"/proc/{pid}/map_files/{self.start:x}-{self.end:x}"


class SystemCall(NamedTuple):
    number: int
    arguments: tuple[int, ...]
    stack: int
    # The address after the instruction that made it.
    place: int


def system_call(thread: int) -> SystemCall | None:
    """The one in which the thread waits, if it does."""
    with suppress(*GONE):
        words = atomicfile.read_text(f"/proc/{thread}/syscall").split()
        if len(words) == 9:
            number, *arguments, stack, place = (int(word, 0) for word in words)
            return SystemCall(number, tuple(arguments), stack, place)
    return None


def status(pid: int) -> dict[str, str]:
    with suppress(*GONE):
        lines = atomicfile.read_text(f"/proc/{pid}/status").split("\n")
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def threads(pid: int) -> list[int]:
    with suppress(*GONE):
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def is_alive(pid: int) -> bool:
    return not status(pid).get("State", "Z").startswith("Z")


def is_exiting(pid: int) -> bool:
    """Also while it frees its memory, and while a container's first process awaits the others."""
    return "VmRSS" not in status(pid) or was_killed(pid)


def program(pid: int) -> str:
    """The name of the file that it runs."""
    with suppress(*GONE):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return ""


def was_killed(pid: int) -> bool:
    """Whether it is gone, or SIGKILL has been sent to it. That stays pending in its zombie."""
    pending = status(pid).get("ShdPnd")
    return pending is None or bool(int(pending, 16) >> (signal.SIGKILL - 1) & 1)


def resident_bytes(pid: int) -> int:
    return int(status(pid).get("VmRSS", "0").split()[0]) << 10


def named(pid: int) -> str:
    """Name the process for a message, with the pid that `ps` shows inside the container."""
    if not (found := status(pid)):
        return "a process that has exited"
    return f"process {quoted(found['Name'])} (pid {found.get('NSpid', str(pid)).split()[-1]})"


def mappings(pid: int) -> list[Mapping]:
    found = []
    with suppress(*GONE):
        for line in atomicfile.read_text(f"/proc/{pid}/maps").split("\n")[:-1]:
            bounds, rights, offset, _, _, *path = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in bounds.split("-"))
            found.append(Mapping(start, end, rights, int(offset, 16), "".join(path)))
    return found


def page_runs(
    pid: int, start: int, end: int, is_wanted: Callable[[int], bool]
) -> Iterator[tuple[int, int]]:
    """Ranges of pages. `is_wanted` gets a page's flags: the top byte of its entry in pagemap."""
    marks, page = _marks(is_wanted), mmap.PAGESIZE
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for base in range(start, end, _PAGES_AT_ONCE * page):
            count = min(_PAGES_AT_ONCE, (end - base) // page)
            flags = os.pread(pagemap.fileno(), 8 * count, base // page * 8)[7::8]
            for run in re.finditer(b"\1+", flags.translate(marks)):
                yield base + run.start() * page, base + run.end() * page


@functools.cache
def _marks(is_wanted: Callable[[int], bool]) -> bytes:
    """Made once, because a frozen process may have thousands of mappings to go through."""
    return bytes(map(is_wanted, range(256)))


def descriptors(pid: int) -> dict[int, str]:
    """What each one refers to."""
    found = {}
    with suppress(*GONE):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(*GONE):
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def open_paths(pid: int) -> set[str]:
    return set(descriptors(pid).values())
