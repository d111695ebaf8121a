"""Find processes that a tracing tool has probed, such as a GPU monitoring agent."""

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.gpu.users import LIBCUDA
from warmpod.linux import procfs
from warmpod.linux.syscalls import closing

_FIX = "turn off the tool that traces it, such as eBPF GPU monitoring, and start a new pod"


def require_none(pids: Iterable[int]) -> None:
    for pid in pids:
        mappings = procfs.mappings(pid)
        # The kernel adds this mapping when a probe is first hit, and CRIU refuses it.
        if any(mapping.path.startswith("[uprobes") for mapping in mappings):
            detail = f"{procfs.named(pid)} has run into a uprobe, so CRIU cannot save it"
            raise SnapshotError(Reason.DUMP_FAILED, f"{detail}; {_FIX}")
        for mapping in mappings:
            # CRIU would save a breakpoint that was never hit, and the restored process would trap.
            is_code = "x" in mapping.rights and LIBCUDA.fullmatch(mapping.path)
            if is_code and _is_patched(pid, mapping):
                detail = f"{procfs.named(pid)} has a uprobe set in {quoted(mapping.path)}"
                raise SnapshotError(
                    Reason.DUMP_FAILED, f"{detail}, which would hang a restore; {_FIX}"
                )


def _is_patched(pid: int, code: procfs.Mapping) -> bool:
    """Setting a breakpoint gives the process a copy of that page, so only copies are compared."""
    with (
        suppress(*procfs.GONE),
        closing(os.open(f"/proc/{pid}/mem", os.O_RDONLY)) as memory,
        closing(os.open(code.file_in(pid), os.O_RDONLY | os.O_NONBLOCK)) as file,
    ):
        for start, end in procfs.page_runs(pid, code.start, code.end, _is_copy):
            for page in range(start, end, mmap.PAGESIZE):
                stored = os.pread(file, mmap.PAGESIZE, code.offset + page - code.start)
                if os.pread(memory, len(stored), page) != stored:
                    return True
    return False


def _is_copy(flags: int) -> bool:
    return bool(flags & (procfs.PRESENT | procfs.SWAPPED) and not flags & procfs.OF_A_FILE)
