"""Which of a process's pages can be dropped, and supplied again later."""

import re
from typing import NamedTuple

from warmpod.linux import atomicfile, procfs
from warmpod.shim.memory.spans import joined

# A start and an end.
Span = tuple[int, int]

# A thread's stack has fewer pages than this. When a thread exits, the kernel writes there and does
# not wait for a missing page.
_SMALLEST = 256 << 10
# Locked, a device's, watched by userfaultfd, hugetlb, sealed, not copied by a fork, or the stack.
_UNSAFE = {"lo", "io", "pf", "mm", "um", "uw", "ui", "ht", "sl", "dc", "wf", "gd"}
# With these the kernel or a GPU may write to the memory although every thread is held.
_ASYNCHRONOUS = ("/[aio]", "anon_inode:[io_uring]", "/dev/nvidia")
_ANONYMOUS = re.compile(
    r"^(\w+)-(\w+) rw.p \w+ \S+ 0 .*\n(?:[A-Z].*\n)*?"
    r"Anonymous: +(\d+) kB\n(?:[A-Z].*\n)*?AnonHugePages: +(\d+) kB\n(?:[A-Z].*\n)*?VmFlags:(.*)",
    re.MULTILINE,
)


class Droppable(NamedTuple):
    spans: list[Span]
    # Those of them whose mapping has huge pages.
    huge: list[Span]


def droppable(pid: int) -> Droppable:
    found = Droppable([], [])
    smaps = atomicfile.read_text(f"/proc/{pid}/smaps")
    for start, end, kibibytes, huge_kibibytes, flags in _ANONYMOUS.findall(smaps):
        if int(kibibytes) << 10 < _SMALLEST or _UNSAFE & set(flags.split()):
            continue
        own = joined(list(procfs.page_runs(pid, int(start, 16), int(end, 16), _is_own)))
        large = [(first, last) for first, last in own if last - first >= _SMALLEST]
        found.spans.extend(large)
        found.huge.extend(large if int(huge_kibibytes) else ())
    return found


def anonymous_mappings(pid: int) -> list[Span]:
    """For a held process. Empty if anything but its threads could write to its memory."""
    mappings = procfs.mappings(pid)
    is_pinned = procfs.status(pid)["VmPin"].split()[0] != "0"
    if is_pinned or any(mapping.path.startswith(_ASYNCHRONOUS) for mapping in mappings):
        return []
    return [
        (mapping.start, mapping.end)
        for mapping in mappings
        if re.fullmatch("rw.p", mapping.rights) and re.match(r"$|\[heap|\[anon:", mapping.path)
    ]


def _is_own(flags: int) -> bool:
    """A page that a fork still shares would come back as a copy for each process."""
    return bool(
        flags & procfs.PRESENT and flags & procfs.EXCLUSIVE and not flags & procfs.OF_A_FILE
    )
