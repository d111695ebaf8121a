"""The names, labels and bucket bounds that dashboards and alerts rely on."""

from warmpod.api.events import Event, Outcome
from warmpod.cri_proxy.status import metrics
from warmpod.cri_proxy.status.counters import Counters


def samples(counters):
    registry = metrics.for_scrape(counters.totals, True, "", None)
    return [sample for family in registry.collect() for sample in family.samples]


def test_calls_made_before_the_library_is_loaded_are_counted_once():
    counters = Counters()
    counters.call("Early", "OK", 0.002, 0.0002)

    counters.record_with(metrics.record)
    counters.call("Early", "OK", 0.3, 0.0002)

    found = [sample for sample in samples(counters) if sample.labels.get("method") == "Early"]
    buckets = {s.labels["le"]: s.value for s in found if s.name.endswith("call_seconds_bucket")}
    assert [s.value for s in found if s.name == "warmpod_cri_calls_total"] == [2]
    assert (buckets["0.001"], buckets["0.0025"], buckets["0.25"], buckets["1.0"]) == (0, 1, 1, 2)
    assert [s.name for s in found if s.name.endswith("_created")] == []


def test_restore_is_counted_by_phase_even_while_the_disk_does_not_answer():
    counters = Counters()
    counters.record_with(metrics.record)

    counters.outcome(Outcome(Event.RESTORED, "", phases={"one": 2}, cold_start_seconds=30, size=7))

    values = {(s.name, *s.labels.values()): s.value for s in samples(counters)}
    assert values["warmpod_phase_seconds_sum", "restore", "one"] == 2
    assert values["warmpod_snapshot_bytes_total", "restore"] == 7
    assert values["warmpod_saved_seconds",] == 28
    assert values["warmpod_outcomes_total", "SnapshotMiss", "NoSnapshot"] == 0
    assert ("warmpod_store_bytes",) not in values
