"""Makes each Python in an image start the agent, whatever a wrapper does to PYTHONPATH.

Python runs the lines of every .pth file in its site directories, even with -E or -I.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from warmpod.linux import trees
from warmpod.linux.syscalls import closing, open_beneath
from warmpod.snapshot import guest_files

NAME = "00-warmpod.pth"
_SITE = re.compile(r"(.+/)?lib(64)?/python3[^/]*/(site|dist)-packages")
_ON_THE_WAY = re.compile(r"(.+/)?lib(64)?(/python3[^/]*)?")
# These hold many directories, and no Python that a program would run.
_SKIPPED = re.compile(
    r"(.+/)?(python3[^/]*/[^/]+|[^/]+-linux-gnu|usr/share|include|node_modules|pkgs|\.git)"
    r"|proc|sys|dev|etc"
)
# Among the deepest above a lib is /home/USER/.cache/pypoetry/virtualenvs/NAME.
_MAX_DEPTH, _MAX_FOLDERS = 7, 10_000


def line() -> bytes:
    """It does nothing in a container that starts cold, which lacks the folder."""
    folder = f"{guest_files.MOUNT}/python"
    steps = (
        "import os, sys",
        f"sys.path.insert(0, {folder!r})",
        f"os.path.isdir({folder!r}) and __import__('warmpod_start')",
        f"sys.path.remove({folder!r})",
    )
    return "; ".join(steps).encode() + b"\n"


def install(rootfs: str) -> None:
    """Before the container exists. A Python that this misses still has PYTHONPATH."""
    with closing(os.open(rootfs, os.O_PATH)) as root:
        for site in list(_sites(root)):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            # An image that was made from a checkpoint has it already.
            with (
                suppress(FileExistsError),
                closing(open_beneath(root, f"{site}/{NAME}", flags, 0o644)) as file,
            ):
                os.fchmod(file, 0o644)
                os.write(file, line())


def _sites(root: int) -> Iterator[str]:
    pending = deque(["."])
    for _ in range(_MAX_FOLDERS):
        if not pending:
            return
        folder = pending.popleft()
        for name, status in trees.entries(root, folder):
            path = os.path.normpath(f"{folder}/{name}")
            if not stat.S_ISDIR(status.st_mode):
                continue
            if _SITE.fullmatch(path):
                yield path
            elif _ON_THE_WAY.fullmatch(path):
                pending.appendleft(path)
            elif path.count("/") < _MAX_DEPTH and not _SKIPPED.fullmatch(path):
                pending.append(path)
