"""python -m warmpod.shim resident | COMMAND DIRECTORY [ARGUMENT...]

The proxy starts the resident worker, whose forks are all of its workers. The wrapper runs the rest.
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The module of each command. It is imported alone, so that a start pays for no other.
_FOR_WRAPPER = {
    "create": "starting.create",
    "rollback": "starting.rollback",
    "ctr": "capturing.ctr",
}
_DETACHED = {"restore": "restoring.restore_worker", "sleep": "sleep.worker"}
_SUPERVISED = {
    "capture": "capturing.capture_worker",
    "checkpoint": "capturing.checkpoint",
    "health": "restoring.health",
    "recover": "capturing.recover",
    "release": "workload.release",
    "turn": "starting.start_turn",
}


def main() -> None:
    arguments: list[str] = []
    if sys.argv[1:] == ["resident"]:
        from warmpod.shim import resident

        name, directory = resident.serve()
    elif len(sys.argv) > 2 and sys.argv[1] in _FOR_WRAPPER:
        name, directory, *arguments = sys.argv[1:]
    else:
        sys.exit(f"usage: {__doc__}")
    from warmpod.lifecycle import roster, steps
    from warmpod.lifecycle.state_dir import StateDir

    folder = StateDir(directory)
    # A container that is not a pod's has no directory.
    with suppress(FileNotFoundError):
        roster.join(folder, name)
    # A container can sleep any number of times, and its log is in RAM.
    if name != "sleep":
        steps.listeners.append(lambda step, _: _log(folder.log, f"{name}: {step.value}"))
    if name not in _SUPERVISED:
        status = _main_of(name)(folder, *arguments)
    else:
        from warmpod.shim.supervision import Supervision

        # Heartbeats begin before the slow imports do.
        supervision = Supervision()
        _main_of(name)(folder, supervision)
        status = 0
    sys.stdout.flush()
    sys.stderr.flush()
    # containerd is waiting, and a thread that is stuck in a driver or a volume must not hold it up.
    os._exit(status)


def _main_of(name: str) -> Callable[..., Any]:
    module = (_FOR_WRAPPER | _DETACHED | _SUPERVISED)[name]
    run: Callable[..., Any] = importlib.import_module(f"warmpod.shim.{module}").main
    return run


def _log(path: str, text: str) -> None:
    now = time.time()
    when = time.strftime("%H:%M:%S", time.gmtime(now))
    # A container that is not a pod's has no directory, and a pod's may have been removed.
    with suppress(OSError), open(path, "a") as log:
        log.write(f"step {text} at {when}.{int(now % 1 * 1000):03}Z, pid {os.getpid()}\n")


if __name__ == "__main__":
    main()
