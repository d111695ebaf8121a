"""Where a container sees warmpod's guest code."""

import glob
import os

from warmpod.linux import atomicfile

MOUNT = "/.warmpod"
# Part of the fingerprint, because a snapshot's memory holds the source pod's agent. Change it only
# when warmpod can no longer talk to such an agent: every workload is then captured again.
PROTOCOL = "3ef4decf888a"
_SOURCE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "guest")


def modules() -> dict[str, bytes]:
    """The content of each, by the name of its file."""
    names = sorted(set(glob.glob("*.py", root_dir=_SOURCE)) - {"__init__.py"})
    return {name: atomicfile.read_bytes(os.path.join(_SOURCE, name)) for name in names}
