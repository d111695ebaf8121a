"""Find the node's NVIDIA driver. Its libraries are then loaded by their absolute paths.

The loader's own search would miss them: the GPU Operator and GKE keep the driver outside it, and
the Helm chart's bundle has a loader of its own.
"""

import glob
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.linux import atomicfile
from warmpod.linux.syscalls import closing, open_in_root, through

CUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
# In order: the GPU Operator, GKE, Container-Optimized OS, Flatcar, Talos, a container, the node.
ROOTS = (
    "/run/nvidia/driver",
    "/home/kubernetes/bin/nvidia",
    "/var/lib/nvidia",
    "/opt/nvidia/current",
    "/usr/local/glibc",
    "/usr/local/nvidia",
    "/",
)
# Here the GPU Operator names its root, which its Helm values can move.
OPERATOR_STATUS = "/run/nvidia/validations/driver-ready"
MODULE_VERSION = "/sys/module/nvidia/version"
LOADER_CACHE = "/etc/ld.so.cache"
NOT_FOUND = "NVIDIA's driver was not found"

_MULTIARCH = f"usr/lib/{os.uname().machine}-linux-gnu"
_FOLDERS = (
    *(_MULTIARCH, f"{_MULTIARCH}/nvidia/current", _MULTIARCH.removeprefix("usr/")),
    *("usr/lib64", "lib64", "usr/lib", "lib", "usr/local/lib", "run/opengl-driver/lib", "."),
)
_ELF_64 = b"\x7fELF\x02"
_VERSION = r"(\d{3,}(?:\.\d+){1,2})"
_IN_NAME = re.compile(rf"\.so\.{_VERSION}$")
# Every libcuda holds the path of its own version's application profiles.
_IN_CONTENT = re.compile(rf"nvidia-application-profiles-{_VERSION}-rc".encode())
_BLOCK, _OVERLAP, _LARGEST = 4 << 20, 64, 512 << 20
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Libraries(NamedTuple):
    root: str
    cuda: str
    nvml: str
    # Of libcuda. Empty if it does not tell.
    version: str


def find(root: str = "") -> Libraries:
    """Find the libraries that fit the loaded kernel module. A `root` limits the search to it."""
    roots = [root] if root else [*_gpu_operator_root(), *ROOTS]
    module, problems = _text(MODULE_VERSION), []
    for found in (pair for place in roots for pair in _pairs(place)):
        if not (
            problem := _version_problem(found, module) or ("" if root else _owner_problem(found))
        ):
            return found
        problems.append(problem)
    missing = (
        f"{NOT_FOUND}: no {CUDA} and {NVML} under"
        f" {printable(', '.join(dict.fromkeys(roots)))}; install the driver, or set"
        " gpu.driver_root to the folder that holds it"
    )
    raise SnapshotError(Reason.NODE_NOT_SET_UP, next(iter(problems), missing))


def version_in(path: str) -> str:
    """A libcuda's version by its content, since an image can give the file any name."""
    with open(path, "rb") as file:
        tail = b""
        while file.tell() < _LARGEST and (block := file.read(_BLOCK)):
            if found := _IN_CONTENT.search(tail + block):
                return found[1].decode()
            tail = block[-_OVERLAP:]
    return ""


def node_has_gpus() -> bool:
    """Whether a missing driver is a fault. On a node without GPUs it is not."""
    cards = (
        _text(f"{card}/vendor") == _NVIDIA and _text(f"{card}/class").startswith(_DISPLAY_CLASS)
        for card in glob.glob("/sys/bus/pci/devices/*")
    )
    return any(cards) or bool(glob.glob("/dev/nvidia[0-9]*")) or os.path.exists(MODULE_VERSION)


def only_root_can_change(path: str) -> bool:
    """Whether only root can change the file, or put another in its place."""
    while True:
        found = os.stat(path)
        is_sticky = stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_ISVTX
        shared = stat.S_IWOTH | (stat.S_IWGRP if found.st_gid else 0)
        if found.st_uid or (found.st_mode & shared and not is_sticky):
            return False
        if path == (path := os.path.dirname(path)):
            return True


def _text(path: str) -> str:
    with suppress(OSError):
        return atomicfile.read_text(path).strip()
    return ""


def _gpu_operator_root() -> list[str]:
    return re.findall(r"^NVIDIA_DRIVER_ROOT=(/.*)$", _text(OPERATOR_STATUS), re.MULTILINE)


def _pairs(root: str) -> Iterator[Libraries]:
    folders = [*(_ld_folders() if root == "/" else ()), *_FOLDERS]
    for nvml in _files(root, folders, NVML):
        for cuda in _files(root, folders, CUDA):
            yield Libraries(root, cuda, nvml, _version_by_name(cuda) or version_in(cuda))


def _ld_folders() -> list[str]:
    given = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    cached = re.findall(r"\0(/[^\0]*)/lib(?:cuda|nvidia-ml)\.so\.1(?=\0)", _text(LOADER_CACHE))
    return [folder for folder in (*given, *cached) if folder.startswith("/")]


def _files(root: str, folders: list[str], name: str) -> list[str]:
    """A link to an absolute path, as Debian's alternatives are, is followed within the root."""
    found = []
    for folder in folders:
        with (
            suppress(OSError),
            closing(os.open(root, os.O_PATH)) as top,
            closing(open_in_root(top, f"{folder}/{name}", os.O_RDONLY | os.O_NONBLOCK)) as fd,
        ):
            # The driver has 32-bit libraries of the same names.
            if os.read(fd, len(_ELF_64)) == _ELF_64:
                found.append(os.readlink(through(fd)))
    return list(dict.fromkeys(found))


def _version_by_name(path: str) -> str:
    return found[1] if (found := _IN_NAME.search(path)) else ""


def _version_problem(found: Libraries, module: str) -> str:
    nvml = _version_by_name(found.nvml)
    if len({found.version, nvml} - {""}) > 1:
        return (
            f"the driver's libraries do not match: {printable(found.cuda)} is {found.version}, and"
            f" {printable(found.nvml)} is {nvml}; install the driver again"
        )
    if module and (version := found.version or nvml) not in (module, ""):
        return (
            f"the driver's libraries under {printable(found.root)} are {version}, and its kernel"
            f" module is {printable(module)}; reboot the node, or set gpu.driver_root"
        )
    return ""


def _owner_problem(found: Libraries) -> str:
    """On most nodes /home/kubernetes could be an ordinary user's home."""
    if only_root_can_change(found.cuda) and only_root_can_change(found.nvml):
        return ""
    return (
        f"a user other than root can change the driver under {printable(found.root)}, so root does"
        " not load it; correct its owner, or set gpu.driver_root to trust it"
    )
