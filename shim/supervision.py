"""A worker's side of the channel to its supervisor."""

import os
import queue
import select
import signal
import threading
import time
from contextlib import suppress
from typing import TypeVar

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.lifecycle import channel, messages, steps

T = TypeVar("T")

_STOPPED = "the container was stopped, or warmpod was"


class Supervision:
    """A cancellation takes effect at the next wait or check, never in the middle of a dump."""

    def __init__(self) -> None:
        self._channel = channel.to_parent(msgspec.Raw)
        self._inbox: queue.SimpleQueue[msgspec.Raw | None] = queue.SimpleQueue()
        self._cancelled, self._why = os.eventfd(0), ""
        signal.signal(signal.SIGTERM, lambda *_: self.cancel())
        steps.listeners.append(lambda step, seconds: self.say(messages.Progress(step, seconds)))
        for loop in (self._listen, self._beat):
            threading.Thread(target=loop, daemon=True).start()

    @property
    def is_cancelled(self) -> bool:
        return bool(self._why)

    def cancel(self, why: str = _STOPPED) -> None:
        self._why = self._why or why
        os.eventfd_write(self._cancelled, 1)
        self._inbox.put(None)

    def check(self) -> None:
        if self._why:
            raise SnapshotError(Reason.INTERRUPTED, self._why)

    def say(self, message: messages.FromWorker) -> None:
        with suppress(ConnectionError):
            self._channel.send(message)

    def receive(self, kind: type[T]) -> T:
        if (raw := self._inbox.get()) is None:
            raise SnapshotError(Reason.INTERRUPTED, self._why)
        return msgspec.json.decode(raw, type=kind)

    def ask(self, question: messages.Question) -> None:
        self.check()
        self.say(question)
        self.receive(messages.Proceed)
        self.check()

    def wait(self, fd: int, seconds: float | None) -> bool:
        """Whether `fd` became readable in time."""
        ready = select.select([self._cancelled, fd], [], [], seconds)[0]
        self.check()
        return bool(ready)

    def _listen(self) -> None:
        for message in self._channel:
            self._inbox.put(message)
        self.cancel()

    def _beat(self) -> None:
        while True:
            self.say(messages.Alive())
            time.sleep(messages.HEARTBEAT)
