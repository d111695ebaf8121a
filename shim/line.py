"""A capture's line to the proxy, on stdin and stdout. When the proxy hangs up, the capture ends."""

import os
import select
import signal
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Outcome, Reason
from warmpod.lifecycle.plan import Step


class Line:
    def __init__(self) -> None:
        # A signal takes effect at the next wait, never in the middle of a dump.
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGTERM, lambda *_: None)

    def say(self, step: Step) -> None:
        with suppress(BrokenPipeError):
            os.write(1, step.value)

    def ask(self, question: Step, permission: Step) -> None:
        self.say(question)
        ready = select.select([0, self._signals], [], [])[0]
        if ready != [0] or os.read(0, 100) != permission.value:
            raise _interrupted()

    def wait(self, fd: int, seconds: float | None) -> bool:
        """Whether `fd` became readable in time."""
        ready = select.select([0, self._signals, fd], [], [], seconds)[0]
        if set(ready) - {fd}:
            raise _interrupted()
        return bool(ready)

    def check(self) -> None:
        if select.select([0, self._signals], [], [], 0)[0]:
            raise _interrupted()

    def report(self, outcome: Outcome) -> None:
        with suppress(BrokenPipeError):
            os.write(1, msgspec.json.encode(outcome) + b"\n")


def _interrupted() -> SnapshotError:
    return SnapshotError(Reason.INTERRUPTED, "the container was stopped, or warmpod was")
