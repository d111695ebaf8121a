"""Rehearse a copy of the kit, with no network, and with the checkout and the cache hidden.

python -m integration.gpu_kit.rehearsal KIT OUTDIR [OPTION...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from integration.gpu_kit import layout, sandbox
from integration.node.paths import CACHE, REPO

# What a machine that is only borrowed may be able to send back.
_MAX_FILES, _MAX_SIZE = 8, 16 << 20
_LOG_SHOWN = 20_000


def _hide():
    sandbox.unshare("net")
    sandbox.unshare("mnt")
    for folder in (REPO, CACHE):
        sandbox.cover(folder, {})


def main(kit, out, *options):
    shutil.rmtree(out, ignore_errors=True)
    path = [entry for entry in os.get_exec_path() if not Path(entry).is_relative_to(REPO)]
    variables = {**os.environ, "PATH": ":".join(path), "PYTHONPATH": ""}
    with tempfile.TemporaryDirectory() as top:
        copy = shutil.copytree(kit, Path(top, "kit"))
        command = [copy / "run", "--rehearse", *options, "out"]
        status = subprocess.call(command, cwd=top, env=variables, preexec_fn=_hide)
        if Path(top, "out").exists():
            shutil.copytree(Path(top, "out"), out)
    sizes = [file.stat().st_size for file in Path(out).glob("**/*")]
    if len(sizes) > _MAX_FILES or max(sizes, default=0) > _MAX_SIZE:
        sys.exit(f"{out} has too many files, or one that is too large")
    if status and (log := Path(out, layout.LOG)).exists():
        print(log.read_text(errors="replace")[-_LOG_SHOWN:])
    print(f"The results are in {out}")
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
