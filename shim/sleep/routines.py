"""Answer scrapes, and probes that come by way of a sidecar, on a held container's own sockets."""

import asyncio
import http.client
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from warmpod.shim.net import prober
from warmpod.shim.sleep import sockets
from warmpod.shim.sleep.sockets import Sockets
from warmpod.shim.sleep.traffic import Connection, Key, Traffic

# By port and path: the content type, and the body.
Metrics = dict[tuple[int, str], tuple[str, bytes]]

_MAX_METRICS = 8 << 20
_TIMEOUT = 2
# A client that has said nothing for this long may be waiting for the server to speak.
_SILENCE = 0.25
_PLAIN = "text/plain; version=0.0.4"


async def read_metrics(scraped: Iterable[tuple[int, str]], address: str) -> Metrics:
    """With no credentials, so the copy holds nothing that any caller could not get."""

    def read(line: socket.socket, path: str) -> tuple[str, bytes]:
        line.settimeout(_TIMEOUT)
        client = http.client.HTTPConnection(address, line.getpeername()[1])
        client.sock = line
        client.request("GET", path, headers={"User-Agent": "warmpod", "Connection": "close"})
        reply = client.getresponse()
        body = reply.read(_MAX_METRICS + 1)
        if reply.status != http.HTTPStatus.OK or len(body) > _MAX_METRICS:
            raise ValueError(reply.status)
        return " ".join(reply.headers.get("Content-Type", _PLAIN).split()), body

    found = {}
    for port, path in scraped:
        with suppress(OSError, ValueError, http.client.HTTPException, asyncio.TimeoutError):
            connecting = prober.connect(address, port, prober.MARK)
            with await asyncio.wait_for(connecting, _TIMEOUT) as line:
                found[port, path] = await asyncio.to_thread(read, line, path)
    return found


class Routines:
    """All of it runs on the pod's loop, and only while no thread of the container can run."""

    def __init__(
        self, traffic: Traffic, held: Sockets, metrics: Metrics, wake: Callable[[], None]
    ) -> None:
        self._traffic, self._held, self._metrics, self._wake = traffic, held, metrics, wake
        self._replies: dict[Key, asyncio.Task[None]] = {}
        self._accepted: set[Key] = set()
        self._timer: asyncio.TimerHandle | None = None

    def serve(self) -> None:
        for key, line in self._held.inbound.items():
            known = None if key in self._replies else self._traffic.connections.get(key)
            if known and known.routine and known.is_busy and sockets.has_data(line):
                self._begin(known, line, closes=False)
        for port, listener in self._held.listeners:
            while sockets.is_readable(listener) and self._may_accept(port):
                self._accept(port, listener)

    async def finish(self) -> None:
        if self._timer:
            self._timer.cancel()
        await asyncio.gather(*self._replies.values())

    def _may_accept(self, port: int) -> bool:
        """A connection cannot be put back, and only the first in line can be taken."""
        waiting = [
            each
            for key, each in self._traffic.connections.items()
            if key.port == port and not each.is_ignored
            if key not in self._held.inbound and key not in self._accepted
        ]
        unclear = [c for c in waiting if not c.routine and (c.exchanges or not c.has_ended[0])]
        if waiting and not unclear:
            return True
        if not waiting or any(time.monotonic() - c.seen_at >= _SILENCE for c in unclear):
            self._wake()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SILENCE / 4, self._look_again)
        return False

    def _look_again(self) -> None:
        self._timer = None
        self.serve()

    def _accept(self, port: int, listener: socket.socket) -> None:
        line, (address, client_port, *_) = listener.accept()
        key = Key(sockets.packed(address), client_port, port)
        if (known := self._traffic.connections.get(key)) and known.routine:
            self._accepted.add(key)
            self._begin(known, line, closes=True)
        else:
            self._traffic.forget(key)
            line.close()

    def _begin(self, connection: Connection, line: socket.socket, closes: bool) -> None:
        assert connection.routine
        key, (path, size, _) = connection.key, connection.routine
        kind, body = self._metrics.get((key.port, path), (_PLAIN, b""))
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n"
        reply = f"{head}{'Connection: close' * closes}".rstrip().encode("latin-1") + b"\r\n\r\n"

        async def answer() -> None:
            try:
                line.recv(size, socket.MSG_DONTWAIT)
                await asyncio.wait_for(_send(line, reply + body), _TIMEOUT)
            except (OSError, asyncio.TimeoutError):
                # Whatever the container sent next would be taken for the rest of this reply.
                with suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
            finally:
                del self._replies[key]
                if closes:
                    line.close()
                    self._accepted.discard(key)
                    self._traffic.forget(key)

        self._replies[key] = asyncio.create_task(answer())


async def _send(line: socket.socket, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[line.send(left, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            await asyncio.sleep(0.005)
