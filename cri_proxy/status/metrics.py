"""The proxy's Prometheus metrics. Only those of the latest workloads have users' names."""

import functools
from collections.abc import Callable, Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from warmpod.api.events import Event, Reason
from warmpod.cri_proxy.status.counters import Totals
from warmpod.cri_proxy.status.disk_use import DiskUse
from warmpod.kube.objects import WorkloadStarts
from warmpod.store import usage

disable_created_metrics()  # type: ignore[no-untyped-call]

MAX_WORKLOADS = 50
_CALL_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1, 5, 30, 120)
_PHASE_BOUNDS = (0.01, 0.05, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 600)
_HISTOGRAMS = (
    ("action_seconds", "How long captures and restores take.", ["action"], _PHASE_BOUNDS),
    ("phase_seconds", "How long each of their phases takes.", ["action", "phase"], _PHASE_BOUNDS),
    ("wake_seconds", "How long a wake from `ram` or `disk` takes.", ["depth"], _PHASE_BOUNDS),
    (
        "cri_call_seconds",
        "How long CRI calls take, with the time in containerd.",
        ["method"],
        _CALL_BOUNDS,
    ),
    ("cri_proxy_seconds", "How long they take in the proxy's own code.", ["method"], _CALL_BOUNDS),
)
# These start from zero with each proxy.
_RECORDED: dict[str, Counter | Histogram] = {
    name: Histogram(name, about, labels, "warmpod", registry=None, buckets=bounds)
    for name, about, labels, bounds in _HISTOGRAMS
} | {
    "cri_calls": Counter(
        "warmpod_cri_calls",
        "CRI calls, other than streams and image pulls.",
        ["method", "code"],
        registry=None,
    )
}


def record(name: str, labels: tuple[str, ...], amount: float) -> None:
    _adder(name, labels)(amount)


@functools.cache
def _adder(name: str, labels: tuple[str, ...]) -> Callable[[float], None]:
    series = _RECORDED[name].labels(*labels)
    return series.inc if isinstance(series, Counter) else series.observe


def for_scrape(
    totals: Totals,
    is_containerd_up: bool,
    config_problem: str,
    use: DiskUse | None,
    workloads: Sequence[tuple[str, WorkloadStarts]] = (),
) -> CollectorRegistry:
    """The metrics of one scrape. `use` is None while the store's disk does not answer."""
    registry = CollectorRegistry()
    for metric in (*_RECORDED.values(), ProcessCollector(registry=None)):
        registry.register(metric)
    counter = functools.partial(Counter, namespace="warmpod", registry=registry)
    gauge = functools.partial(Gauge, namespace="warmpod", registry=registry)

    outcomes = counter(
        "outcomes", "Events of annotated pods, since the node booted.", ["event", "reason"]
    )
    # increase() does not see a series' first step, so the series of the hit rate start at zero.
    outcomes.labels(Event.RESTORED.value, "")
    outcomes.labels(Event.CAPTURED.value, "")
    outcomes.labels(Event.MISS.value, Reason.NO_SNAPSHOT.value)
    for event, reasons in totals.outcomes.items():
        for reason, count in reasons.items():
            outcomes.labels(event, reason).inc(count)
    moved = counter("snapshot_bytes", "Bytes captured, restored or fetched since boot.", ["action"])
    for action in ("capture", "restore", "fetch"):
        moved.labels(action).inc(totals.bytes.get(action, 0))
    saved = gauge("saved_seconds", "Time to Ready saved since boot. A slow restore lowers it.")
    saved.set(totals.saved_seconds)
    freed = counter("gpu_freed_seconds", "Time asleep since boot, times the number of GPUs.")
    freed.inc(totals.gpu_seconds_freed)
    gauge("containerd_up", "1 if containerd answers.").set(is_containerd_up)
    gauge("config_ok", "0 while the config is invalid.").set(not config_problem)
    names = ["pod_namespace", "workload", "container"]
    starts = counter("workload_starts", "Starts, by `Restored` or the reason.", [*names, "result"])
    ready = gauge(
        "workload_ready_seconds", "Median time to Ready, `restored` or `cold`.", [*names, "start"]
    )
    for found in usage.summaries(workloads[-MAX_WORKLOADS:]):
        labels = found.namespace, found.workload, found.container
        for result, count in {"Restored": found.restored, **found.misses}.items():
            starts.labels(*labels, result).inc(count)
        medians = {"restored": found.median_restored_seconds, "cold": found.median_cold_seconds}
        for start, seconds in medians.items():
            if seconds is not None:
                ready.labels(*labels, start).set(seconds)
    if use:
        snapshots = gauge("snapshots", "Snapshots on this node.", ["state"])
        for state, count in use.snapshots.items():
            snapshots.labels(state).set(count)
        gauge("store_bytes", "Disk space that the snapshots take.").set(use.bytes)
        gauge("store_free_bytes", "Free space on the store's disk.").set(use.free_bytes)
        gauge("store_min_free_bytes", "What a capture must leave free.").set(use.min_free_bytes)
    return registry
