"""A folder for the front of the PATH, with the programs that CRIU and the runtime wrapper run.

k3s puts busybox first on the PATH, and its tar lacks an option that CRIU gives.
"""

import os
import shutil
import sys

from warmpod.linux import atomicfile

_NAMES = ("tar", "gzip", "nsenter", "setsid")
_SYSTEM = "/usr/bin:/bin:/usr/sbin:/sbin"


def link(folder: str) -> None:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    places = [os.path.join(sys.prefix, "bundled"), *f"{_SYSTEM}:{os.defpath}".split(":")]
    for name in _NAMES:
        found = (shutil.which(name, path=place) for place in (*places, *os.get_exec_path()))
        real = (os.path.realpath(path) for path in found if path)
        if program := next((p for p in real if os.path.basename(p) != "busybox"), None):
            atomicfile.remove(draft := os.path.join(folder, f".{name}.{os.getpid()}"))
            os.symlink(program, draft)
            os.replace(draft, os.path.join(folder, name))


def put_first(folder: str) -> None:
    os.environ["PATH"] = os.pathsep.join((folder, *os.get_exec_path()))
