"""How long a fetch will still take, and whether a pod should wait for it."""

import math
from collections import deque

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_duration, format_size

# A rate over less time than this says more about the connection's set-up than about the store.
_LEAST_SAMPLE = 1.0


class Throughput:
    """Times are on one monotonic clock. The rate is that of the last `window` seconds."""

    def __init__(self, total: int, began: float, window: float) -> None:
        self.total, self._began, self._window = total, began, window
        self._samples: deque[tuple[float, int]] = deque()
        self.moved = 0

    @property
    def in_all(self) -> int:
        """What it will have moved in the end. A fetch that is resumed has part of the total."""
        return self.moved + self.total - (self._samples[-1][1] if self._samples else 0)

    def note(self, done: int, now: float) -> None:
        self.moved += done - self._samples[-1][1] if self._samples else 0
        self._samples.append((now, done))
        self._forget(now)

    def seconds_left(self, now: float) -> float | None:
        """None while it is too early to say."""
        self._forget(now)
        if self._samples:
            then, first = self._samples[0]
            _, done = self._samples[-1]
            # It may then wait for a restore that is reading it, which is no stall.
            if done == self.total:
                return 0
            if done > first and now - then >= _LEAST_SAMPLE:
                return (self.total - done) * (now - then) / (done - first)
        return math.inf if now - self._began >= self._window else None

    def _forget(self, now: float) -> None:
        while len(self._samples) > 1 and self._samples[1][0] <= now - self._window:
            self._samples.popleft()


def require_worth_waiting(
    name: str, throughput: Throughput, now: float, waited: float, cold_start: float, most: float
) -> None:
    """Raises FETCH_TOO_SLOW. `most` is the time left in the kubelet's request."""
    left, what = throughput.seconds_left(now), f"snapshot {name} ({format_size(throughput.total)})"
    if left == math.inf:
        raise SnapshotError(Reason.FETCH_TOO_SLOW, f"the fetch of {what} has stalled")
    if waited + (left or 0) <= min(cold_start, most):
        return
    takes = f"would take another {format_duration(left)}" if left else "has not finished"
    if cold_start < most:
        against = f"a cold start takes {format_duration(cold_start)}"
    else:
        against = f"the kubelet's runtimeRequestTimeout leaves {format_duration(most)} for it"
    raise SnapshotError(Reason.FETCH_TOO_SLOW, f"fetching {what} {takes}, and {against}")
