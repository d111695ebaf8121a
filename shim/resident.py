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

from warmpod.linux import syscalls

# With those that a restore imports only if it needs them.
_MODULES = (
    "restoring.restore_worker",
    "restoring.health",
    "sleep.worker",
    "net.prober",
    "memory.compression",
    "oci.images",
)
_MAX_REQUEST = 4096


def serve() -> tuple[str, str]:
    """Returns only in a fork, with its command and directory. Its channel is its standard input."""
    for name in _MODULES:
        # The fork that needs the module meets the error again. The others, such as the one that
        # thaws a container, must still start.
        with suppress(Exception):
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
    syscalls.name_process(f"warmpod {command}")
    try:
        os.write(0, b"%d\n" % os.getpid())
    except ConnectionError:
        # The proxy has stopped waiting, and has replaced the resident.
        sys.exit()
    return command, directory
