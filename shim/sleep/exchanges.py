"""Tell from a connection's bytes whether a request is in flight. In doubt, one is."""

import re
from collections import deque
from typing import Protocol

_MAX_HEAD = 64 << 10
_REQUEST = re.compile(rb"(?:\A|(?<=\r\n\r\n))([A-Z]{3,10}) \S+ HTTP/1\.[01]\r\n")
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})\b")
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:[^\r]*chunked")
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _END_STREAM, _FRAME_HEAD = 0, 1, 3, 1, 9


class Exchanges(Protocol):
    """`skipped` bytes that came before `data` were not seen."""

    @property
    def is_open(self) -> bool: ...

    def from_client(self, data: bytes, skipped: int = 0) -> None: ...

    def from_server(self, data: bytes, skipped: int = 0) -> None: ...


def beginning_with(data: bytes) -> Exchanges:
    """`data` is the first that the client is seen to send."""
    if data.startswith(_PREFACE):
        return Http2()
    return Unreadable() if data[:2] in (b"\x16\x03", b"\x17\x03") else Http1()


class Unreadable:
    """TLS hides whether a reply has ended, or has only paused."""

    is_open = True

    def from_client(self, data: bytes, skipped: int = 0) -> None:
        pass

    from_server = from_client


class Http1:
    """In a protocol other than HTTP, a request is taken to end when the server speaks."""

    def __init__(self) -> None:
        # The method of each request that has no whole reply yet. Empty while it is not known.
        self._waiting: deque[bytes] = deque()
        self._head, self._tail = b"", b""
        # What is left of a reply: a number of bytes, chunks, or all until the connection closes.
        self._left, self._is_chunked, self._is_endless = 0, False, False

    @property
    def is_open(self) -> bool:
        return bool(self._waiting)

    def from_client(self, data: bytes, skipped: int = 0) -> None:
        methods = _REQUEST.findall(data, 0, _MAX_HEAD) if _REQUEST.match(data) else []
        if methods and self._waiting and not self._waiting[-1]:
            # The rest of a request line that came in parts.
            self._waiting.pop()
        self._waiting.extend(methods or ([] if self._waiting else [b""]))

    def from_server(self, data: bytes, skipped: int = 0) -> None:
        if skipped > self._left and not self._is_chunked:
            self._is_endless = self.is_open
        self._left = max(0, self._left - skipped)
        while data and self._waiting and not self._is_endless:
            data = self._body(data) if self._left or self._is_chunked else self._start(data)

    def _start(self, data: bytes) -> bytes:
        self._head += data
        if not b"HTTP/".startswith(self._head[:5]):
            self._head = b""
            self._waiting.clear()
            return b""
        head, end, rest = self._head.partition(b"\r\n\r\n")
        if not end:
            self._is_endless = len(head) > _MAX_HEAD
            return b""
        self._head, head, status = b"", head.lower(), head[9:12]
        if status.startswith(b"1"):
            # After 101 comes another protocol, such as a WebSocket.
            self._is_endless = status == b"101"
        elif status in (b"204", b"304") or self._waiting[0] == b"HEAD":
            self._waiting.popleft()
        elif _CHUNKED.search(head):
            self._is_chunked, self._tail = True, b"\r\n"
        elif not (length := _LENGTH.search(head)):
            self._is_endless = True
        elif int(length[1]):
            self._left = int(length[1])
        else:
            self._waiting.popleft()
        return rest

    def _body(self, data: bytes) -> bytes:
        if self._is_chunked:
            seen = self._tail + data
            at = seen.find(_LAST_CHUNK + b"HTTP/1.") if len(self._waiting) > 1 else -1
            self._tail, rest = seen[-len(_LAST_CHUNK) :], seen[at + len(_LAST_CHUNK) :] * (at >= 0)
            self._is_chunked = self._tail != _LAST_CHUNK and at < 0
        else:
            rest, self._left = data[self._left :], max(0, self._left - len(data))
        if not self._is_chunked and not self._left:
            self._waiting.popleft()
        return rest


class Http2:
    """Without TLS, as gRPC usually is inside a cluster. Pings and settings open nothing."""

    def __init__(self) -> None:
        self._client, self._server = _Frames(len(_PREFACE)), _Frames(0)
        self._streams, self._latest = set[int](), 0

    @property
    def is_open(self) -> bool:
        return bool(self._streams) or self._client.is_lost or self._server.is_lost

    def from_client(self, data: bytes, skipped: int = 0) -> None:
        for kind, _, stream in self._client.heads(data, skipped):
            if kind == _HEADERS and stream > self._latest:
                self._streams.add(stream)
                self._latest = stream
            elif kind == _RESET:
                self._streams.discard(stream)

    def from_server(self, data: bytes, skipped: int = 0) -> None:
        for kind, flags, stream in self._server.heads(data, skipped):
            if kind == _RESET or (kind in (_DATA, _HEADERS) and flags & _END_STREAM):
                self._streams.discard(stream)


class _Frames:
    def __init__(self, first: int) -> None:
        self._left, self._part, self.is_lost = first, b"", False

    def heads(self, data: bytes, skipped: int) -> list[tuple[int, int, int]]:
        """The type, the flags and the stream of each frame that begins."""
        self.is_lost = self.is_lost or skipped > self._left
        data, at, found = self._part + data, self._left - skipped, []
        while not self.is_lost and len(head := data[at : at + _FRAME_HEAD]) == _FRAME_HEAD:
            found.append((head[3], head[4], int.from_bytes(head[5:], "big") & 0x7FFFFFFF))
            at += _FRAME_HEAD + int.from_bytes(head[:3], "big")
        self._part, self._left = b"" if self.is_lost else data[at:], max(0, at - len(data))
        return found
