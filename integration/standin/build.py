"""Compile the stand-in's two libraries."""

import subprocess
from pathlib import Path

LIBRARIES = {"libcuda.so.1": ["process.c", "checkpoint.c"], "libnvidia-ml.so.1": ["nvml.c"]}


def build(folder):
    for name, sources in LIBRARIES.items():
        command = ["gcc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-pthread"]
        subprocess.run(
            [*command, f"-Wl,-soname,{name}", "-o", Path(folder, name), *sources, "-ldl"],
            cwd=Path(__file__).parent,
            check=True,
        )
