"""Takes part in its capture: through the control directory, or through hooks."""

import os
import socket
import time
from pathlib import Path

from serve import serve

calls = []
if control := os.environ.get("SNAPSHOT_CONTROL_DIR"):
    Path(control, "restore-complete").unlink(missing_ok=True)
    Path(control, "ready-for-snapshot").touch()
    while not Path(control, "restore-complete").exists():
        time.sleep(0.02)
    calls.append(f"released in {socket.gethostname()}")


def hook(name):
    calls.append(f"{name} in {socket.gethostname()}")


def prepare():
    hook("prepared")


async def renew():
    hook("renewed")


def complain():
    raise OSError("no database")


def dawdle():
    time.sleep(60)


def history():
    return calls


serve(hook, history)
