"""The folder of a node's credentials for its shared store. It has the layout of a Secret."""

import os
import re

from warmpod.linux import atomicfile

FOLDER = "/etc/warmpod/store"
_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|DOCKER|SSL|REQUESTS|HTTPS?|NO)_[A-Z0-9_]+")


def load() -> None:
    """A file that is named like one of the stores' variables sets it, unless it is set."""
    for name in os.listdir(FOLDER) if os.access(FOLDER, os.R_OK) else ():
        if _VARIABLE.fullmatch(name):
            os.environ.setdefault(name, atomicfile.read_text(os.path.join(FOLDER, name)).strip())
        elif name == "config.json":
            os.environ.setdefault("DOCKER_CONFIG", FOLDER)
