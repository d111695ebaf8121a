"""Where the time of a capture or a restore went."""

import time

from warmpod.api.units import format_duration

Phases = dict[str, float]


class Clock:
    """Each call ends a phase, so the phases add up to the whole."""

    def __init__(self, since: float = 0) -> None:
        self.phases: Phases = {}
        self._last = since or time.monotonic()

    def __call__(self, name: str, at: float = 0) -> None:
        now = at or time.monotonic()
        self.phases[name] = round(self.phases.get(name, 0) + now - self._last, 4)
        self._last = now


def described(phases: Phases) -> str:
    shown = (f"{name} {format_duration(time)}" for name, time in phases.items() if time >= 0.005)
    return ", ".join(shown)
