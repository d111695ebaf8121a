"""The resident worker: it has imported all that a restore needs, and forks a worker on request.

It holds no state, never touches a container, and exits with the proxy. Its forks do not.
"""

import ctypes
import gc
import importlib
import os
import signal
import socket
import sys
from contextlib import suppress

from warmpod.api.errors import SnapshotError
from warmpod.linux import atomicfile

# With those that a restore imports only if it needs them.
_MODULES = ("restorer", "health", "sleep.worker", "net.prober", "memory.compression", "oci.images")
_MAX_REQUEST = 4096


def serve() -> tuple[str, str]:
    """Returns only in a fork, with its command and directory. Its channel is its standard input."""
    for name in _MODULES:
        # A node without pycriu can restore most snapshots.
        with suppress(SnapshotError):
            importlib.import_module(f"warmpod.shim.{name}")
    with suppress(OSError):
        ctypes.CDLL("libnftables.so.1")
    # A collection in a fork would otherwise copy every page that holds an object.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        # If the proxy has exited already, the first request is empty.
        with suppress(ConnectionError):
            requests.send(b"ready")
        while True:
            try:
                request, channels, _, _ = socket.recv_fds(requests, _MAX_REQUEST, 1)
            except ConnectionError:
                sys.exit()
            if not request:
                sys.exit()
            if not os.fork():
                break
            os.close(channels[0])
    os.dup2(channels[0], 0)
    os.close(channels[0])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    command, _, directory = os.fsdecode(request).partition(" ")
    _rename(command, directory)
    try:
        os.write(0, b"%d\n" % os.getpid())
    except ConnectionError:
        # The proxy has stopped waiting, and has started another.
        sys.exit()
    return command, directory


def _rename(*words: str) -> None:
    """Workers are found by their command lines. The resident's last two words leave room."""
    end = int(atomicfile.read_text("/proc/self/stat").rpartition(")")[2].split()[46])
    old, new = (os.fsencode("\0".join(some)) + b"\0" for some in (sys.argv[1:], words))
    if len(new) > len(old):
        raise ValueError(f"there is no room for the arguments {words}")
    ctypes.memmove(end - len(old), new.ljust(len(old), b"\0"), len(old))
