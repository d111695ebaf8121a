"""The mappings of a process. Reading them walks all its pages, so it is done before the pause."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import quoted
from warmpod.linux import atomicfile, procfs
from warmpod.shim.survey import known
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

_ENTRY = re.compile(
    rb"([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ \d+ *([^\n]*)\n"
    rb"(?:.*\n)+?Shared_Clean: +(\d+) kB\nShared_Dirty: +(\d+) kB\n"
    rb"(?:.*\n)+?(?:ProtectionKey: +(\d+)\n)?VmFlags: (.*)\n"
)
_USERFAULT = {"ui", "um", "uw"}
_LEAST_SHARED_KIB = 256


class Inherited(NamedTuple):
    """A private mapping whose pages a fork has left shared with another process."""

    pid: int
    start: int
    end: int


def survey(inner: int, pid: int, devices: tuple[str, ...]) -> Iterator[Finding | Inherited]:
    """Paths that begin with one of `devices` are left to the GPU's own survey."""
    with suppress(*procfs.GONE):
        for start, end, name, clean, dirty, key, listed in _ENTRY.findall(
            atomicfile.read_bytes(f"/proc/{pid}/smaps")
        ):
            path, flags = os.fsdecode(name), set(listed.decode().split())
            is_anonymous = not path or path.startswith(("[anon:", "[heap]"))
            if is_anonymous and int(clean) + int(dirty) >= _LEAST_SHARED_KIB:
                yield Inherited(inner, int(start, 16), int(end, 16))
            if not path.startswith(("[v", *devices)):
                link = f"/proc/{pid}/map_files/{int(start, 16):x}-{int(end, 16):x}"
                yield from _findings(pid, path, link, flags, int(key or 0))


def _findings(pid: int, path: str, link: str, flags: set[str], key: int) -> Iterator[Finding]:
    is_plain = _is_plain(path, link)
    if is_plain and not key and flags <= known.MAPPING_FLAGS:
        return
    what = f"{procfs.named(pid)} has mapped {quoted(path) if path else 'memory'}"
    lost = [text for flag, text in known.LOST_MAPPING_FLAGS.items() if flag in flags]
    if not is_plain or flags & {"io", "pf"}:
        yield finding("mapping", f"{what}, which CRIU cannot save.")
    elif flags & _USERFAULT:
        yield finding("mapping", f"{what} under a userfaultfd, which CRIU cannot save.")
    elif unknown := flags - known.MAPPING_FLAGS - set(known.LOST_MAPPING_FLAGS):
        # The kernel sets this one on every file of a filesystem with direct access.
        if unknown != {"mm"}:
            yield finding("unknown-state", f"{what} with the flags {' '.join(sorted(unknown))}.")
    else:
        yield finding("memory-settings", f"{what} with {(*lost, 'a protection key')[0]}.")


def _is_plain(path: str, link: str) -> bool:
    if path.startswith("/dev/"):
        with suppress(*procfs.GONE):
            return path == "/dev/zero" or stat.S_ISREG(os.stat(link).st_mode)
    is_file = path.startswith("/") and path != "/secretmem (deleted)"
    return is_file or not path or path.startswith(known.SPECIAL_MAPPINGS)
