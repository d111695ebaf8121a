"""python -m integration.gpu_kit.build FOLDER: make the kit from the working tree."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from integration.gpu_kit import layout
from integration.node import debian, software
from integration.node.cache import cached
from integration.node.paths import REPO
from integration.standin import build as standin
from warmpod.api import toml

MAX_SIZE = 55 << 20
TARGET_PYTHON = "3.12"
OTHER_RELEASE, OTHER_FAKE = "595", standin.WITH_CUSTOM_STORAGE
SOURCES = ("warmpod", "integration")
# Of warmpod's dependencies, those that a plan, a capture and a restore import.
DEPENDENCIES = (
    "cuda-bindings",
    "msgspec",
    "nvidia-ml-py",
    "protobuf",
    "pyfastcdc",
    "tomlkit",
    "xxhash",
    "zstandard",
)
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
# The shim loads the first by name. Python and the driver need the rest to fit the C library.
_FOR_PYTHON = ("libnftables.so.1", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")
_FOR_PYTHON += ("libutil.so.1", "libresolv.so.2")


def build(kit):
    shutil.rmtree(kit, ignore_errors=True)
    unwanted = shutil.ignore_patterns("__pycache__", "gpu_records", "test_*.py")
    for name in SOURCES:
        shutil.copytree(REPO / name, kit / layout.SOURCE / name, ignore=unwanted)
    shutil.copy(Path(__file__).with_name("run"), kit)
    shutil.copy(_programs(), kit)
    shutil.copy(_other_libcuda(), kit)
    _pack_fake(kit / layout.FAKE)
    # A rehearsal uses the python3 on PATH.
    ask = ["python3", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    for version in {TARGET_PYTHON, _output(*ask)}:
        shutil.copytree(_wheels(version), kit / layout.WHEELS / version)
    about = {
        "commit": _output("git", "-C", REPO, "rev-parse", "HEAD"),
        "has_uncommitted_changes": bool(_output("git", "-C", REPO, "status", "-s")),
    }
    (kit / layout.ABOUT).write_text(json.dumps(about))
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    if size > MAX_SIZE:
        sys.exit(f"{kit} has {size / 2**20:.1f} MiB, and may have {MAX_SIZE >> 20}")
    print(f"{kit}: {size / 2**20:.1f} MiB")


def _output(*command):
    return subprocess.check_output(command, text=True).strip()


def _pack(folder, archive):
    with tarfile.open(archive, "w:xz", preset=3) as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name)


def _cached_archive(name, recipe, fill):
    def build(folder):
        with tempfile.TemporaryDirectory() as content:
            fill(Path(content))
            _pack(Path(content), folder / name)

    return cached(f"gpu-kit-{name.partition('.')[0]}", recipe, build) / name


def _programs():
    forky = software.root_filesystem()

    def fill(folder):
        _add_runtime(forky, folder)
        pycriu = forky / "usr/lib/python3/dist-packages/pycriu"
        target = layout.Work(folder).packages / "pycriu"
        shutil.copytree(pycriu, target, ignore=shutil.ignore_patterns("__pycache__"))

    recipe = ((forky / "usr/sbin/criu").stat().st_ctime_ns, str(layout.USUAL_WORK), _FOR_PYTHON)
    return _cached_archive(layout.PROGRAMS, recipe, fill)


def _add_runtime(forky, folder):
    """With their own C library. runc runs itself again, so it cannot be started through ld.so."""
    here, there = layout.Work(folder), layout.Work(layout.USUAL_WORK)
    for made in (here.programs, here.libraries):
        made.mkdir()
    names = {here.loader.name, *_FOR_PYTHON, *_needed(forky / _LIBRARIES / _FOR_PYTHON[0], forky)}
    for program in ("criu", "runc"):
        copy = shutil.copy(forky / "usr/sbin" / program, here.programs)
        names |= _needed(copy, forky)
        _output("patchelf", "--set-interpreter", there.loader, copy)
        # Unlike RUNPATH, RPATH wins over LD_LIBRARY_PATH and covers the libraries' own needs.
        _output("patchelf", "--force-rpath", "--set-rpath", there.libraries, copy)
    for name in names:
        shutil.copy(forky / _LIBRARIES / name, here.libraries)


def _needed(file, root):
    """The names of the libraries that it loads, directly or not."""
    found, pending = set(), [file]
    while pending:
        names = set(_output("patchelf", "--print-needed", pending.pop()).split()) - found
        found |= names
        pending += [root / _LIBRARIES / name for name in names]
    return found


def _other_libcuda():
    library = software.libcuda(OTHER_RELEASE)
    return _cached_archive(layout.OTHER_LIBCUDA, library.name, lambda to: shutil.copy(library, to))


def _pack_fake(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("driver", "other", "dev"):
            (folder / part).mkdir()
        standin.libraries(folder / "driver")
        standin.libraries(folder / "other", OTHER_FAKE)
        standin.device_nodes(folder / "dev")
        _pack(folder, archive)


def _wheels(python):
    listed = toml.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [line for line in listed if re.match(r"[\w.-]+", line)[0] in DEPENDENCIES]
    return cached(
        f"gpu-kit-wheels-{python}",
        wanted,
        lambda folder: debian.pip("download", python, "--dest", folder, *wanted),
    )


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve())
