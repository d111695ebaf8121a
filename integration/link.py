"""A way to a server that carries bytes at a set rate, counts them, and can stall or lie."""

import fcntl
import math
import os
import socket
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial

_PART = 256 << 10
# Seconds of the rate that an idle link saves up.
_BURST = 0.02
# The middle of a part this large is past any header.
_BODY = 8 << 10


class Link:
    """All connections share `rate`, in bytes a second. Nothing passes beyond `allowance`.

    While `lies` is set, one bit is wrong in each large part of a reply.
    """

    def __init__(self, listener, connect, rate):
        self.address = "{}:{}".format(*listener.getsockname())
        self.rate, self.allowance, self.carried = rate, math.inf, 0
        self.lies = False
        # Whether the rate and the count are those of the requests, and not of the replies.
        self.is_upward = False
        self._listener, self._connect = listener, connect
        self._lock, self._free_at = threading.Lock(), 0

    def serve(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        with suppress(OSError), near, self._connect() as far:
            far.settimeout(None)
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(
                target=_pump, args=(near, far, partial(self._pay, True)), daemon=True
            )
            requests.start()
            _pump(far, near, partial(self._pay, False))
            requests.join()

    def _pay(self, is_upward, size):
        """Returns whether to alter the part."""
        if is_upward != self.is_upward:
            return False
        while self.carried >= self.allowance:
            time.sleep(0.02)
        with self._lock:
            now = time.monotonic()
            due = self._free_at = max(self._free_at, now - _BURST) + size / self.rate
            self.carried += size
        time.sleep(max(0, due - now))
        return self.lies and size >= _BODY


def _pump(source, target, pay):
    """The bytes stay in the kernel, so that the link takes little of the CPU."""
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PART)
    with suppress(OSError):
        while size := os.splice(source.fileno(), into, _PART):
            if pay(size):
                part = bytearray(os.read(out, size))
                part[len(part) // 2] ^= 1
                target.sendall(part)
                size -= len(part)
            while size:
                size -= os.splice(out, target.fileno(), size)
    for end in (source, target):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


@contextmanager
def running(listener, connect, rate=math.inf):
    link = Link(listener, connect, rate)
    threading.Thread(target=link.serve, daemon=True).start()
    with listener:
        try:
            yield link
        finally:
            link.rate = link.allowance = math.inf
            listener.shutdown(socket.SHUT_RDWR)
