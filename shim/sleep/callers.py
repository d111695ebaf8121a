"""Answers the calls on a sleep worker's socket, each in a thread of its own."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import msgspec

from warmpod.lifecycle import messages
from warmpod.lifecycle.channel import Channel
from warmpod.lifecycle.sleep_calls import Call, Status
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile, syscalls
from warmpod.shim.sleep.traffic import Traffic

# A probe's packets are looked at a moment after they have passed.
_LAG = 0.1


@dataclass
class Order:
    call: Call
    # None until it is answered.
    problem: str | None = None


class Callers:
    """The worker reads and writes the public fields with `changed` held."""

    def __init__(self, folder: StateDir, last_used: Callable[[], float]) -> None:
        self._folder, self._last_used, self.changed = folder, last_used, threading.Condition()
        self.traffic: Traffic | None = None
        self.is_awake, self.freed_gpus = True, 0
        # When a caller last needed it awake.
        self.woken_at = 0.0
        self.orders: list[Order] = []
        self.is_wanted = self.is_leaving = self.is_uninstalling = False
        self.wakes = self.probes = self.watchers = 0

    def listen(self) -> None:
        atomicfile.remove(self._folder.sleep_socket)
        listener = socket.socket(socket.AF_UNIX)
        with syscalls.short_path(self._folder.sleep_socket) as path:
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

    def want(self) -> None:
        if not self.is_wanted:
            with self.changing():
                self.is_wanted, self.woken_at = True, time.monotonic()

    def answer(self, order: Order | None, problem: str = "") -> None:
        with self.changing():
            if order and order.problem is None:
                order.problem = problem

    def _status(self, problem: str = "", used: float = 0) -> Status:
        return Status(os.getpid(), self.is_awake, self.freed_gpus, used, problem, self.is_leaving)

    def _serve(self, line: socket.socket) -> None:
        with suppress(OSError, msgspec.DecodeError), closing(Channel[Call](line, Call)) as channel:
            call = channel.receive()
            if call is Call.WATCH:
                self._watch(channel)
            elif call is Call.PROBE:
                self._probe(channel)
            elif call in (Call.WAKE, Call.LEAVE, Call.UNINSTALL):
                self._wake(channel, call)
            elif call is Call.STATUS:
                used = self._last_used() if self.is_awake else 0
                channel.send(self._status(used=max(used, self.woken_at)))
            else:
                channel.send(self._status(self._order(call)))

    def _watch(self, channel: Channel[Call]) -> None:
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

    @contextmanager
    def excusing(self) -> Iterator[bool]:
        """Around a probe, which may call the server. Yields whether the container is awake."""
        with self.changed:
            is_awake = self.is_awake
            self.probes += is_awake
            if is_awake and self.traffic:
                self.traffic.probing_until = math.inf
        try:
            yield is_awake
        finally:
            with self.changing():
                self.probes -= is_awake
                if is_awake and self.traffic and not self.probes:
                    self.traffic.probing_until = time.monotonic() + _LAG

    def _probe(self, channel: Channel[Call]) -> None:
        with self.excusing() as is_awake:
            channel.send(Status(os.getpid(), is_awake))
            list(channel)

    def _wake(self, channel: Channel[Call], call: Call) -> None:
        with self.changed:
            self.wakes += 1
            self.is_leaving |= call is not Call.WAKE
            self.is_uninstalling |= call is Call.UNINSTALL
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.is_awake)
        try:
            channel.send(self._status())
            list(channel)
        finally:
            with self.changing():
                self.wakes, self.woken_at = self.wakes - 1, time.monotonic()

    def _order(self, call: Call) -> str:
        with self.changed:
            if not self.is_awake:
                return "" if call is Call.SLEEP else "it is not awake"
            self.orders.append(order := Order(call))
            self.changed.notify_all()
            self.changed.wait_for(lambda: order.problem is not None)
        return order.problem or ""
