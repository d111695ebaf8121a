"""CRIU's options and logs. runc runs CRIU, and reads the options from a file of ours."""

import os
import re
from contextlib import suppress

from warmpod.api.errors import printable
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile

_SHARED = (
    "tcp-established",
    "file-locks",
    "ext-unix-sk",
    # The gate keeps traffic away. CRIU's own lock would also cut off the other containers.
    "network-lock skip",
)
_DUMP = ("link-remap", "skip-in-flight", "ghost-limit 512M")
_ERROR = re.compile(r"Error \([^)]*\): (.+)")
# These are harmless, or only say that something else has failed.
_VAGUE = (
    "RLIMIT_NOFILE for self",
    "cgroupd: recv req",
    "FAILED",
    "failed with",
    "exited, status",
    "killed by signal",
    "Dump files (pid",
)


def configure_dump(folder: StateDir, watched_paths: tuple[str, ...] = (), *more: str) -> None:
    _configure(folder, *_DUMP, *more, *(f'irmap-scan-path "{path}"' for path in watched_paths))


def configure_restore(folder: StateDir, *more: str) -> None:
    _configure(folder, "leave-stopped", *more)


def _configure(folder: StateDir, *options: str) -> None:
    # With no plugins to find, CRIU leaves CUDA to us.
    no_plugins = os.path.join(folder.criu_work, "no-plugins")
    os.makedirs(no_plugins, mode=0o700, exist_ok=True)
    lines = [*_SHARED, *options, f"libdir {no_plugins}", ""]
    atomicfile.write_bytes(folder.criu_config, os.fsencode("\n".join(lines)))


def explain(folder: StateDir, action: str, error: Exception) -> str:
    """The first error in CRIU's log is the cause. The later ones report its effects."""
    with suppress(OSError):
        log = atomicfile.read_bytes(os.path.join(folder.criu_work, f"{action}.log"))
        for message in _ERROR.findall(log.decode(errors="replace")):
            if not any(words in message for words in _VAGUE):
                return f"CRIU: {printable(message.rstrip('. '))}"
    return f"runc: {error}"
