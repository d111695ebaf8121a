"""Lends a container the RAM for a copy of its GPU memory, by raising its memory limits for a time.

A loan comes only from RAM that no pod may claim under its own limit. Pods without a limit can
still run the node out of memory, so the borrower is made the OOM killer's first choice.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_size
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import Loan
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.linux import cgroups, memory_limits, oom_score, page_cache, processes, procfs

# What the driver and CRIU's parasite need in the container, beyond the copy itself.
_SLACK = 64 << 20
# Page tables, and the driver's own records.
_OVERHEAD = 1 / 128
# Of the node's RAM. The kubelet evicts pods when little is free.
_KEPT_FREE = 0.05
_MEBIBYTE = 1 << 20
# Seconds that a process has to give memory back, as it does while it exits.
_FREEING = 10


def require_on_node(gpu_memory: int) -> None:
    if gpu_memory and (free := page_cache.available_memory()) < _with_overhead(gpu_memory):
        raise _refusal(gpu_memory, f"the node has {format_size(free)}")


def take(folder: StateDir, plan: Plan, init: int, gpu_memory: int, more: int = 0) -> None:
    """`more` is other memory that the container is about to get. Raises MEMORY_LIMIT."""
    room = memory_limits.room(init) if gpu_memory else None
    size = _with_overhead(gpu_memory)
    # A copy that only just fits would leave the program none of its own headroom.
    if room is None or 2 * size + more <= room:
        return
    with locked(_lock(plan.settings)):
        own, above = memory_limits.split_at_pod(init, plan.container.pod.uid)
        limits = memory_limits.read(own)
        others = _loans(plan.settings)
        obstacle = (
            _obstacle(plan.settings, size, above, others) if limits else "it cannot be raised"
        )
        if obstacle and size + more > room:
            left = format_size(max(0, room - more))
            raise _refusal(gpu_memory, f"the tightest memory limit leaves {left}; {obstacle}")
        if obstacle:
            return
        usual = {path: limit - _lent_on(path, others) for path, limit in limits.items()}
        loan = Loan(size, usual, init, oom_score.read(init))
        folder.set(loan=loan)
        oom_score.change(processes.tree(init), loan.oom_score, oom_score.FIRST_TO_GO)
        for path, limit in limits.items():
            memory_limits.write(path, limit + size)


def repay(folder: StateDir, settings: Settings) -> None:
    """Once the copy is gone. It does nothing for a container without a loan."""
    if (loan := folder.read_state().loan) is None:
        return
    with locked(_lock(settings)):
        loans = _loans(settings)
        for path, usual in reversed(loan.limits.items()):
            # The cgroup may have gone with its container.
            with suppress(FileNotFoundError):
                raised = usual + _lent_on(path, loans)
                # Any other value is that of a resize, which the kubelet has made meanwhile.
                if memory_limits.value(path) == raised:
                    _lower(path, raised - loan.size, loan.init)
        if procfs.is_alive(loan.init):
            oom_score.change(processes.tree(loan.init), oom_score.FIRST_TO_GO, loan.oom_score)
        folder.set(loan=None)


@contextmanager
def with_usual_score(folder: StateDir, init: int) -> Iterator[None]:
    """For a dump, which stores each process's OOM score."""
    if (loan := folder.read_state().loan) is None:
        yield
        return
    oom_score.change(processes.tree(init), oom_score.FIRST_TO_GO, loan.oom_score)
    try:
        yield
    finally:
        oom_score.change(processes.tree(init), loan.oom_score, oom_score.FIRST_TO_GO)


def _obstacle(settings: Settings, size: int, above: list[str], others: list[Loan]) -> str:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allowed = settings.gpu.max_loan.on(total) - sum(loan.size for loan in others)
    if allowed < size:
        return f"gpu.max_loan allows {format_size(max(0, allowed))} more"
    free = page_cache.available_memory() - int(_KEPT_FREE * total)
    free = min([free, *memory_limits.rooms(above)]) - memory_limits.unspent_by_pods(above)
    return f"the pods' limits leave {format_size(max(0, free))} to lend" if free < size else ""


def _lower(path: str, limit: int, init: int) -> None:
    """Below what is in use, cgroup v2 calls the OOM killer. cgroup v1 only refuses."""

    def frees_enough() -> bool:
        deadline = time.monotonic() + _FREEING
        while cgroups.held(os.path.dirname(path)) > limit:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    # The OOM killer could choose another container of the pod. memory.high only throttles.
    if not path.endswith("memory.high") and not frees_enough():
        processes.kill_all(processes.tree(init))
        frees_enough()
    for tries_left in reversed(range(20 * _FREEING)):
        try:
            memory_limits.write(path, limit)
            return
        except OSError as error:
            # cgroup v1 also counts the cache that it has yet to write back.
            if error.errno != errno.EBUSY or not tries_left:
                raise
        time.sleep(0.05)


def _loans(settings: Settings) -> list[Loan]:
    found = []
    for folder in StateDir.all(settings):
        # A container may be removed at any time, and a newer release's records cannot be read.
        with suppress(OSError, ValueError):
            found.append(folder.read_state().loan)
    return [loan for loan in found if loan]


def _lent_on(path: str, loans: list[Loan]) -> int:
    """Two containers of one pod can both have raised the pod's limit."""
    return sum(loan.size for loan in loans if path in loan.limits)


def _with_overhead(gpu_memory: int) -> int:
    """In whole pages, to which the kernel would round a limit."""
    return int(gpu_memory * (1 + _OVERHEAD) + _SLACK) // _MEBIBYTE * _MEBIBYTE


def _lock(settings: Settings) -> str:
    return os.path.join(settings.run_dir, "loans.lock")


def _refusal(gpu_memory: int, cause: str) -> SnapshotError:
    needed = format_size(_with_overhead(gpu_memory))
    return SnapshotError(
        Reason.MEMORY_LIMIT, f"copying GPU memory takes {needed} of RAM, and {cause}"
    )
