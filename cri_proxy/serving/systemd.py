"""Socket activation and sd_notify. Their variables are unset, so that no child sees them."""

import asyncio
import os
import socket
from contextlib import suppress

from warmpod.api.errors import WarmpodError

_FIRST_DESCRIPTOR = 3


def listener() -> socket.socket | None:
    """The socket that systemd holds open while no proxy runs, if there is one."""
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    if pid != str(os.getpid()):
        return None
    if count != "1":
        raise WarmpodError(
            f"systemd passed {count} sockets", "warmpod.socket must have one ListenStream."
        )
    inherited = socket.socket(fileno=_FIRST_DESCRIPTOR)
    if (inherited.family, inherited.type) != (socket.AF_UNIX, socket.SOCK_STREAM):
        # Whoever can reach it can run anything as root.
        raise WarmpodError(
            "systemd passed a socket that is not a Unix stream socket",
            "ListenStream in warmpod.socket must be a path.",
        )
    inherited.set_inheritable(False)
    return inherited


async def report() -> None:
    """Report readiness, and then answer the watchdog for as long as the event loop runs."""
    address = os.environ.pop("NOTIFY_SOCKET", "")
    watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
    if not address:
        return
    address = "\0" + address[1:] if address.startswith("@") else address
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        notify.sendto(b"READY=1", address)
        while watchdog_seconds:
            await asyncio.sleep(watchdog_seconds / 6)
            # A busy systemd must not hold up a call.
            with suppress(OSError):
                notify.sendto(b"WATCHDOG=1", socket.MSG_DONTWAIT, address)
