"""Count the proxy's calls and outcomes. Every label comes from the code, never from a user.

A restarted proxy forwards calls before it imports prometheus_client, so early samples wait here.
"""

import os
import time
from collections import deque
from collections.abc import Callable

import msgspec

from warmpod.api.events import Event, Outcome
from warmpod.api.settings import Settings
from warmpod.linux import atomicfile
from warmpod.store import usage

FORMAT = 1
# With metrics turned off, nothing ever takes the samples.
_MAX_WAITING = 10_000
_ACTIONS = {Event.CAPTURED: "capture", Event.RESTORED: "restore"}

# Takes a metric's name, the values of its labels, and the amount.
Recorder = Callable[[str, tuple[str, ...], float], None]


class Totals(msgspec.Struct):
    """The counts since the node booted. They are saved, so they outlive a proxy."""

    format: int = FORMAT
    since: float = msgspec.field(default_factory=time.time)
    # By event, then by reason or "".
    outcomes: dict[str, dict[str, int]] = {}
    # By capture, restore or fetch.
    bytes: dict[str, int] = {}
    saved_seconds: float = 0
    capture_seconds: float = 0
    gpu_seconds_freed: float = 0

    def count(self, event: Event) -> int:
        return sum(self.outcomes.get(event.value, {}).values())


def read_totals(settings: Settings) -> Totals:
    found = atomicfile.read_if_sound(_path(settings), Totals)
    return found if found and found.format == FORMAT else Totals()


def _path(settings: Settings) -> str:
    return os.path.join(settings.run_dir, "totals.json")


class Counters:
    """Only the event loop's thread may use the counters."""

    def __init__(self) -> None:
        self.totals, self.usage = Totals(), usage.Usage()
        # Successful listings of the sandboxes, which the kubelet makes every second.
        self.listings = 0
        self._waiting: deque[tuple[str, tuple[str, ...], float]] = deque(maxlen=_MAX_WAITING)
        self._record: Recorder = lambda *sample: self._waiting.append(sample)

    def record_with(self, recorder: Recorder) -> None:
        self._record = recorder
        while self._waiting:
            recorder(*self._waiting.popleft())

    def call(self, method: str, code: str, seconds: float, own_seconds: float) -> None:
        if method == "ListPodSandbox" and code == "OK":
            self.listings += 1
        self._record("cri_calls", (method, code), 1)
        self._record("cri_call_seconds", (method,), seconds)
        self._record("cri_proxy_seconds", (method,), own_seconds)

    def outcome(self, outcome: Outcome) -> None:
        totals, reason = self.totals, outcome.reason.value if outcome.reason else ""
        reasons = totals.outcomes.setdefault(outcome.event.value, {})
        reasons[reason] = reasons.get(reason, 0) + 1
        totals.bytes["fetch"] = totals.bytes.get("fetch", 0) + outcome.fetched
        if outcome.event is Event.AWAKE:
            depth = "disk" if "memory" in outcome.phases else "ram"
            self._record("wake_seconds", (depth,), sum(outcome.phases.values()))
        if (action := _ACTIONS.get(outcome.event)) is None:
            return
        totals.bytes[action] = totals.bytes.get(action, 0) + outcome.size
        for phase, seconds in outcome.phases.items():
            self._record("phase_seconds", (action, phase), seconds)
        took = sum(outcome.phases.values())
        self._record("action_seconds", (action,), took)
        if outcome.event is Event.CAPTURED:
            totals.capture_seconds += took
        elif not outcome.is_resume:
            totals.saved_seconds += outcome.cold_start_seconds - took

    def load(self, settings: Settings) -> None:
        self.totals, self.usage = read_totals(settings), usage.read(settings)
        self.save(settings)

    def save(self, settings: Settings) -> None:
        atomicfile.write(_path(settings), self.totals)


COUNTERS = Counters()
