"""python -m warmpod.shim COMMAND FOLDER [ARGUMENT...]. Only the wrapper and the proxy run this."""

import importlib
import os
import sys

# Each is a module, imported alone so that a restore pays for no other.
COMMANDS = ("create", "rollback", "capture", "checkpoint", "recover", "health", "ctr")
# msgspec and tarfile load these if they can, and work without. They would add 25 ms to a restore.
_OPTIONAL = ("typing_extensions", "bz2", "lzma", "compression.zstd")


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in COMMANDS:
        sys.exit(f"usage: {__doc__}")
    hidden = [name for name in _OPTIONAL if sys.argv[1] == "create" and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    command = importlib.import_module(f"warmpod.shim.{sys.argv[1]}")
    for name in hidden:
        del sys.modules[name]
    from warmpod.lifecycle.plan import StateDir

    status = command.main(StateDir(sys.argv[2]), *sys.argv[3:])
    sys.stdout.flush()
    sys.stderr.flush()
    # containerd is waiting, and a thread that is stuck in a driver or a volume must not hold it up.
    os._exit(status)


if __name__ == "__main__":
    main()
