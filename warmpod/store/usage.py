"""How each workload has started on this node, and how often each snapshot was restored."""

import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from warmpod.api.settings import Settings
from warmpod.kube.objects import WorkloadStarts
from warmpod.linux import atomicfile

FORMAT = 1
MAX_WORKLOADS, MAX_SAMPLES = 500, 25
# The workload of pods that have no controller.
BARE = "Pod/*"


class Usage(msgspec.Struct):
    format: int = FORMAT
    # With their namespaces, the latest to start last.
    workloads: list[tuple[str, WorkloadStarts]] = []
    # By the snapshot's id.
    restores: dict[str, int] = {}

    def of(self, namespace: str, workload: str, container: str) -> WorkloadStarts:
        found = (s for ns, s in self.workloads if _key(ns, s) == (namespace, workload, container))
        return next(found, WorkloadStarts(workload, container))

    def put(self, namespace: str, starts: WorkloadStarts) -> None:
        others = [entry for entry in self.workloads if _key(*entry) != _key(namespace, starts)]
        self.workloads = [*others, (namespace, starts)][-MAX_WORKLOADS:]


class Summary(msgspec.Struct, frozen=True):
    """As `status --json` prints it."""

    namespace: str
    workload: str
    container: str
    starts: int
    restored: int
    hit_rate: float
    median_restored_seconds: float | None
    median_cold_seconds: float | None
    commonest_miss: str | None
    misses: dict[str, int]


def summaries(entries: Iterable[tuple[str, WorkloadStarts]]) -> list[Summary]:
    """The entries of several nodes are added up."""
    groups = defaultdict(list)
    for namespace, starts in entries:
        groups[_key(namespace, starts)].append(starts)
    return [_summary(key, group) for key, group in sorted(groups.items())]


def _summary(key: tuple[str, str, str], group: list[WorkloadStarts]) -> Summary:
    restored = sum(starts.restored for starts in group)
    misses = sum((Counter(starts.misses) for starts in group), Counter[str]())
    return Summary(
        *key,
        count := restored + misses.total(),
        restored,
        restored / (count or 1),
        _median([seconds for starts in group for seconds in starts.restored_seconds]),
        _median([seconds for starts in group for seconds in starts.cold_seconds]),
        max(misses, key=misses.__getitem__, default=None),
        dict(misses),
    )


def _median(samples: list[float]) -> float | None:
    return statistics.median(samples) if samples else None


def _key(namespace: str, starts: WorkloadStarts) -> tuple[str, str, str]:
    return namespace, starts.workload, starts.container


def read(settings: Settings) -> Usage:
    """Figures that cannot be read start again from zero."""
    with suppress(OSError, ValueError, atomicfile.Newer):
        return atomicfile.decode(atomicfile.read_bytes(path(settings)), Usage, FORMAT)
    return Usage()


def path(settings: Settings) -> str:
    return os.path.join(settings.state_dir, "usage.json")
