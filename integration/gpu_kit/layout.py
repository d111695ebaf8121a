"""Where the kit's files are: in the built kit, in the work folder of a run, and in its results."""

import os
from pathlib import Path

# In the built kit.
ABOUT = "kit.json"
SOURCE = "src"
WHEELS = "wheels"
PROGRAMS = "programs.tar.xz"
OTHER_LIBCUDA = "other-libcuda.tar.xz"
FAKE = "fake.tar.xz"

# The paths of CRIU's and runc's loader and libraries are written into them, so this one is fixed.
# A run has a /run of its own.
USUAL_WORK = Path("/run/warmpod-kit")
# Where the GPU Operator keeps its driver, and a rehearsal keeps the fake.
FAKE_DRIVER = Path("/run/nvidia/driver/usr/lib/x86_64-linux-gnu")

# In OUTDIR.
RECORD = "record.json"
LOG = "kit.log"
CRIU_LOG = "criu.log"

WORK_VARIABLE = "WARMPOD_KIT_WORK"


class Work:
    """The folder that the stages of one run share."""

    def __init__(self, top=None):
        self.top = Path(top or os.environ[WORK_VARIABLE])
        self.facts = self.top / "facts.json"
        self.source = self.top / SOURCE
        self.packages = self.top / "packages"
        self.python = self.top / "venv/bin/python3"
        self.programs = self.top / "bin"
        self.libraries = self.top / "lib"
        self.loader = self.libraries / "ld-linux-x86-64.so.2"
        self.other_libcuda = self.top / "other-libcuda"
        self.fake = self.top / "fake"
        self.model = self.top / "model"
        # The top layer of the containers' image.
        self.layer = self.top / "layer"
        self.workload = self.layer / "workload"
        # Emptied after each stage.
        self.scratch = self.top / "scratch"
        self.lines = self.scratch / "lines.jsonl"
