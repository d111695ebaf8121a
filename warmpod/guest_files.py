"""Where a container sees warmpod's guest code, and which version of it that is."""

import os

from warmpod import checksums, records

MOUNT = "/.warmpod"
MODULES = ("sitecustomize.py", "warmpod_agent.py")
_SOURCE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "guest")


def read(name: str) -> bytes:
    return records.read_bytes(os.path.join(_SOURCE, name))


def version() -> str:
    """Part of the key: a snapshot's memory holds the agent that the donor loaded."""
    return checksums.of_bytes(b"".join(map(read, MODULES)))[:12]
