"""What the proxy has done, in numbers. Every name that it counts by comes from the code.

These are plain counters, so that no metrics library stands before the first forwarded call.
"""

import bisect
import os
import time
from collections import Counter, defaultdict

import msgspec

from warmpod.api.events import Event, Outcome
from warmpod.api.settings import Settings
from warmpod.linux import atomicfile

FORMAT = 1
CALL_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1, 5, 30, 120)
PHASE_BOUNDS = (0.01, 0.05, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 600)
_ACTIONS = {Event.CAPTURED: "capture", Event.RESTORED: "restore"}


class Spread:
    """How many values lay in each range. The last range has no upper bound."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.sum += value


class Totals(msgspec.Struct):
    """Since the node booted: they outlive a proxy."""

    format: int = FORMAT
    since: float = msgspec.field(default_factory=time.time)
    # By event, then by reason or "".
    outcomes: dict[str, dict[str, int]] = {}
    # By capture, restore or fetch.
    bytes: dict[str, int] = {}
    saved_seconds: float = 0
    capture_seconds: float = 0

    def count(self, event: Event) -> int:
        return sum(self.outcomes.get(event.value, {}).values())


def read_totals(settings: Settings) -> Totals:
    found = atomicfile.read_if_sound(_path(settings), Totals)
    return found if found and found.format == FORMAT else Totals()


def _path(settings: Settings) -> str:
    return os.path.join(settings.run_dir, "totals.json")


class Counters:
    """For the event loop's thread alone."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.calls: Counter[tuple[str, str]] = Counter()
        self.call_seconds: dict[tuple[str, ...], Spread] = defaultdict(lambda: Spread(CALL_BOUNDS))
        self.own_seconds: dict[tuple[str, ...], Spread] = defaultdict(lambda: Spread(CALL_BOUNDS))
        self.phases: dict[tuple[str, ...], Spread] = defaultdict(lambda: Spread(PHASE_BOUNDS))
        self.durations: dict[tuple[str, ...], Spread] = defaultdict(lambda: Spread(PHASE_BOUNDS))

    def call(self, method: str, code: str, seconds: float, own_seconds: float) -> None:
        self.calls[method, code] += 1
        self.call_seconds[method,].add(seconds)
        self.own_seconds[method,].add(own_seconds)

    def outcome(self, outcome: Outcome) -> None:
        totals, reason = self.totals, outcome.reason.value if outcome.reason else ""
        reasons = totals.outcomes.setdefault(outcome.event.value, {})
        reasons[reason] = reasons.get(reason, 0) + 1
        totals.bytes["fetch"] = totals.bytes.get("fetch", 0) + outcome.fetched
        if (action := _ACTIONS.get(outcome.event)) is None:
            return
        totals.bytes[action] = totals.bytes.get(action, 0) + outcome.size
        for phase, seconds in outcome.phases.items():
            self.phases[action, phase].add(seconds)
        took = sum(outcome.phases.values())
        self.durations[action,].add(took)
        if outcome.event is Event.RESTORED:
            totals.saved_seconds += outcome.cold_start_seconds - took
        else:
            totals.capture_seconds += took

    def load(self, settings: Settings) -> None:
        self.totals = read_totals(settings)
        self.save(settings)

    def save(self, settings: Settings) -> None:
        atomicfile.write(_path(settings), self.totals)


COUNTERS = Counters()
