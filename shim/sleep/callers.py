"""Answers the calls on a sleep worker's socket, each in a thread of its own."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import msgspec

from warmpod.lifecycle import messages
from warmpod.lifecycle.channel import Channel
from warmpod.lifecycle.sleep_calls import SleepCall, SleepStatus
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile, syscalls

# A probe's packets are looked at a moment after they have passed.
_LAG = 0.1


@dataclass
class SleepOrder:
    call: SleepCall
    # None until it is answered.
    problem: str | None = None


class Callers:
    """The worker reads and writes the public fields with `changed` held."""

    def __init__(self, status: Callable[[], SleepStatus], on_wake_call: Callable[[], None]) -> None:
        self._status, self._on_wake_call = status, on_wake_call
        self.changed = threading.Condition()
        self.is_awake = True
        self.is_leaving = self.is_uninstalling = False
        self.orders: list[SleepOrder] = []
        # How many calls of each kind are open.
        self.wakes = self.probes = self.watchers = 0
        self._probed_at = 0.0

    def listen(self, folder: StateDir) -> None:
        atomicfile.remove(folder.sleep_socket)
        listener = socket.socket(socket.AF_UNIX)
        with syscalls.short_path(folder.sleep_socket) as path:
            listener.bind(path)
        listener.listen(socket.SOMAXCONN)

        def accept() -> None:
            while True:
                line = listener.accept()[0]
                threading.Thread(target=self._serve, args=(line,), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.changed:
            yield
            self.changed.notify_all()

    def answer(self, order: SleepOrder | None, problem: str = "") -> None:
        with self.changing():
            if order and order.problem is None:
                order.problem = problem

    @contextmanager
    def probing(self) -> Iterator[bool]:
        """Around a probe, which may call the server. Yields whether the container is awake."""
        with self.changed:
            is_awake = self.is_awake
            self.probes += is_awake
        try:
            yield is_awake
        finally:
            with self.changing():
                self.probes -= is_awake
                self._probed_at = time.monotonic()

    def is_probing(self) -> bool:
        return self.probes > 0 or time.monotonic() < self._probed_at + _LAG

    def _serve(self, line: socket.socket) -> None:
        # A caller may hang up at any time.
        with (
            suppress(OSError, msgspec.DecodeError),
            closing(Channel[SleepCall](line, SleepCall)) as channel,
        ):
            call = channel.receive()
            if call is SleepCall.WATCH:
                self._watch(channel)
            elif call is SleepCall.PROBE:
                with self.probing() as is_awake:
                    channel.send(msgspec.structs.replace(self._status(), is_awake=is_awake))
                    list(channel)
            elif call in (SleepCall.WAKE, SleepCall.UNINSTALL):
                self._wake(channel, call)
            elif call in (SleepCall.STATUS, SleepCall.LEAVE):
                with self.changing():
                    self.is_leaving |= call is SleepCall.LEAVE
                channel.send(self._status())
            else:
                problem = self._order(call)
                channel.send(msgspec.structs.replace(self._status(), problem=problem))

    def _watch(self, channel: Channel[SleepCall]) -> None:
        with self.changed:
            self.watchers += 1
        try:
            while True:
                channel.send(self._status())
                with self.changed:
                    self.changed.wait(messages.HEARTBEAT)
        finally:
            with self.changed:
                self.watchers -= 1

    def _wake(self, channel: Channel[SleepCall], call: SleepCall) -> None:
        with self.changing():
            self.wakes += 1
            self.is_uninstalling |= call is SleepCall.UNINSTALL
            self.is_leaving |= self.is_uninstalling
        try:
            self._on_wake_call()
            with self.changed:
                self.changed.wait_for(lambda: self.is_awake)
            channel.send(self._status())
            list(channel)
        finally:
            self._on_wake_call()
            with self.changing():
                self.wakes -= 1

    def _order(self, call: SleepCall) -> str:
        with self.changed:
            if not self.is_awake:
                return "" if call is SleepCall.SLEEP else "it is not awake"
            self.orders.append(order := SleepOrder(call))
            self.changed.notify_all()
            self.changed.wait_for(lambda: order.problem is not None)
        return order.problem or ""
