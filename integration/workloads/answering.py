"""Gives an answer with an id, a time, its own name, and a result that a test can change."""

import socket
import time
import uuid
from pathlib import Path

from serve import serve

asked_at = []


def answer():
    asked_at.append(int(time.time()))
    result = Path("/data/result").read_text()
    return {
        "id": uuid.uuid4().hex,
        "time": asked_at[-1],
        "pod": socket.gethostname(),
        "result": result,
    }


def times_asked():
    return len(asked_at)


def long():
    return "x" * (2 << 20)


serve(answer, times_asked, long)
