"""The tally and the store as Prometheus metrics. No label holds a user's text."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from warmpod.api.events import Event, Reason
from warmpod.cri_proxy.status.counters import Counters, Spread
from warmpod.cri_proxy.status.disk_use import DiskUse

Values = Mapping[Any, float]

# increase() does not see a series' first step, and the hit rate is made of these.
_FROM_ZERO = (
    (Event.RESTORED.value, ""),
    (Event.CAPTURED.value, ""),
    (Event.MISS.value, Reason.NO_SNAPSHOT.value),
)


def of_tally(tally: Counters) -> Iterator[Metric]:
    totals = tally.totals
    outcomes = dict.fromkeys(_FROM_ZERO, 0) | {
        (event, reason): count
        for event, reasons in totals.outcomes.items()
        for reason, count in reasons.items()
    }
    moved = {(action,): totals.bytes.get(action, 0) for action in ("capture", "restore", "fetch")}
    yield _counter("outcomes", "Outcomes of annotated pods.", ("event", "reason"), outcomes)
    yield _counter("snapshot_bytes", "Bytes of snapshots handled.", ("action",), moved)
    yield _gauge("saved_seconds", "Cold starts avoided, less the restores.", totals.saved_seconds)
    yield _histogram("action_seconds", "Whole captures and restores.", ("action",), tally.durations)
    yield _histogram("phase_seconds", "Their phases.", ("action", "phase"), tally.phases)
    yield _counter("cri_calls", "Unary CRI calls.", ("method", "code"), tally.calls)
    yield _histogram("cri_call_seconds", "Whole CRI calls.", ("method",), tally.call_seconds)
    about = "The part of a CRI call not spent waiting for containerd."
    yield _histogram("cri_proxy_seconds", about, ("method",), tally.own_seconds)


def of_health(is_containerd_up: bool, config_problem: str) -> Iterator[Metric]:
    yield _gauge("containerd_up", "Whether containerd answers.", is_containerd_up)
    yield _gauge("config_ok", "0 while the fallback config is in use.", not config_problem)


def of_disk(use: DiskUse) -> Iterator[Metric]:
    snapshots = GaugeMetricFamily("warmpod_snapshots", "Snapshots on this node.", labels=["state"])
    for state, count in use.snapshots.items():
        snapshots.add_metric([state], count)
    yield snapshots
    yield _gauge("store_bytes", "Disk space that they take.", use.bytes)
    yield _gauge("store_free_bytes", "Free space on their disk.", use.free_bytes)
    yield _gauge("store_min_free_bytes", "What a capture must leave free.", use.min_free_bytes)


def render(families: Sequence[Metric]) -> bytes:
    class Given(Collector):
        def collect(self) -> Iterable[Metric]:
            return families

    registry = CollectorRegistry()
    registry.register(Given())
    ProcessCollector(registry=registry)
    return generate_latest(registry)


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"warmpod_{name}", about, value)


def _counter(name: str, about: str, labels: Sequence[str], values: Values) -> Metric:
    family = CounterMetricFamily(f"warmpod_{name}", about, labels=labels)
    for names, value in values.items():
        family.add_metric(names, value)
    return family


def _histogram(
    name: str, about: str, labels: Sequence[str], spreads: Mapping[tuple[str, ...], Spread]
) -> Metric:
    family = HistogramMetricFamily(f"warmpod_{name}", about, labels=labels)
    for names, spread in spreads.items():
        bounds = [*(str(float(bound)) for bound in spread.bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(spread.counts), strict=True))
        family.add_metric(names, buckets, spread.sum)
    return family
