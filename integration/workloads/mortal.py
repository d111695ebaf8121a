"""Exits when asked. With an argument, it fails in that way wherever its hostname has changed."""

import ctypes
import os
import sys
import threading

from serve import serve

fault = sys.argv[1] if sys.argv[1:] else None
hoard = []


def hostname():
    """Out of the agent's sight, or the pod would not be captured."""
    name = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).gethostname(name, len(name))
    return name.value


born_in = hostname()


def health():
    if fault == "dies" and hostname() != born_in:
        os._exit(1)
    assert fault != "unready" or hostname() == born_in


def crash():
    threading.Timer(0.1, os._exit, [3]).start()


def allocate(mebibytes):
    hoard.append(b"x" * (int(mebibytes) << 20))


if os.path.isdir("/scratch"):
    with open("/scratch/cache", "w") as cache:
        cache.write("built at start-up")
    log = open("/scratch/log", "a", buffering=1)  # noqa: SIM115
    log.write("started\n")
serve(health, crash, allocate)
