"""This copy of warmpod: which code it is, and what it brings along."""

import os
import sys
from pathlib import Path

from warmpod.snapshot import checksums


def digest() -> str:
    """A digest of the code. Two installs from git can have one version and different code."""
    # In a checkout, some of the folders are links.
    tree = os.walk(Path(__file__).parents[1], followlinks=True)
    files = sorted(
        Path(top, name) for top, _, names in tree for name in names if name[-3:] == ".py"
    )
    return checksums.of_bytes(b"".join(file.read_bytes() for file in files))[:12]


def bundled_criu() -> str | None:
    """The path of the CRIU that the chart's image brings, if this is that image."""
    path = os.path.join(sys.prefix, "bundled/criu")
    return path if os.path.exists(path) else None


def search_path(usual: str) -> str:
    """A PATH that finds the same programs as will be found once warmpod is installed."""
    criu = bundled_criu()
    return f"{os.path.dirname(criu)}:{usual}" if criu else usual
