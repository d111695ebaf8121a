"""The table of workloads that both `status` commands print."""

from collections.abc import Sequence

from warmpod.api.errors import printable
from warmpod.api.units import format_duration
from warmpod.cli import output
from warmpod.store.usage import Summary

_HEADINGS = ("NAMESPACE", "WORKLOAD", "CONTAINER", "HIT RATE", "RESTORED", "COLD", "COMMONEST MISS")


def show(summaries: Sequence[Summary], is_wide: bool) -> None:
    output.table(([printable(cell) for cell in _row(s, is_wide)] for s in summaries), _HEADINGS)
    print("RESTORED and COLD are the median times to Ready.")


def _row(found: Summary, is_wide: bool) -> tuple[str, ...]:
    medians = found.median_restored_seconds, found.median_cold_seconds
    ranked = sorted(found.misses.items(), key=lambda item: -item[1])[: None if is_wide else 1]
    return (
        found.namespace,
        found.workload,
        found.container,
        f"{found.hit_rate:.0%} of {found.starts}",
        *("-" if seconds is None else format_duration(seconds) for seconds in medians),
        ", ".join(f"{reason} ({count})" for reason, count in ranked) or "-",
    )
