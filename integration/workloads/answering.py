"""Gives an answer with an id, a time, its own name, and a result that a test can change."""

import socket
import time
import uuid
from pathlib import Path

from serve import serve

asked_in = []


def answer():
    asked_in.append(socket.gethostname())
    result = Path("/data/result").read_text()
    return {"id": uuid.uuid4().hex, "time": int(time.time()), "pod": asked_in[-1], "result": result}


def askers():
    return asked_in


def long():
    return "x" * (2 << 20)


serve(answer, askers, long)
