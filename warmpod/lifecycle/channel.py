"""The one protocol between warmpod's processes: typed messages on a socket, one JSON line each."""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

MAX_MESSAGE = 1 << 24


def encode(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    """A line that is cut short means that the other end has closed."""
    if not line.endswith(b"\n"):
        raise ConnectionResetError("the other process closed the channel")
    return msgspec.json.decode(line, type=kind)


class Channel(Generic[T]):
    """The blocking end. It receives messages of type `incoming`, and any thread may send."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.socket, self._incoming = connection, incoming
        self._lines, self._sending = connection.makefile("rb"), threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self.socket.sendall(encode(message))

    def receive(self) -> T:
        """Raises ConnectionError at the end, and TimeoutError if the socket has a timeout."""
        message: T = decode(self._lines.readline(MAX_MESSAGE), self._incoming)
        return message

    def __iter__(self) -> Iterator[T]:
        with suppress(ConnectionError):
            while True:
                yield self.receive()

    def close(self) -> None:
        self._lines.close()
        self.socket.close()


def to_parent(incoming: Any) -> Channel[Any]:
    """A child's end of the channel is its standard input."""
    return Channel(socket.socket(fileno=0), incoming)
