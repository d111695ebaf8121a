"""python -m warmpod.shim COMMAND DIRECTORY [ARGUMENT...]. The wrapper and the proxy run this."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# Each is a module, imported alone so that a restore pays for no other.
UNSUPERVISED = ("create", "rollback", "ctr", "restore", "sleep")
FOR_SUPERVISOR = ("capture", "checkpoint", "recover", "release", "health", "turn")
_MODULES = {"restore": "restorer", "sleep": "sleep.worker", "turn": "start_turn"}
# msgspec and tarfile load these if they can, and work without. They would add 25 ms to a restore.
_OPTIONAL = ("typing_extensions", "bz2", "lzma", "compression.zstd")


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in (*UNSUPERVISED, *FOR_SUPERVISOR, "resident"):
        sys.exit(f"usage: {__doc__}")
    name, directory, *arguments = sys.argv[1:]
    if name == "resident":
        from warmpod.shim import resident

        name, directory = resident.serve()
    hidden = [module for module in _OPTIONAL if name == "create" and module not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    from warmpod.lifecycle import steps
    from warmpod.lifecycle.state_dir import StateDir

    folder = StateDir(directory)
    # A container can sleep any number of times, and its log is in RAM.
    if name != "sleep":
        steps.listeners.append(lambda step, _: _log(folder.log, f"{name}: {step.value}"))
    if name in UNSUPERVISED:
        run = _main_of(name)
        for module in hidden:
            del sys.modules[module]
        status = run(folder, *arguments)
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
    module = _MODULES.get(name, name)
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
