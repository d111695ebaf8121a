"""Replace the source pod's GPU device files in a restored container with its own."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from warmpod.gpu import devices
from warmpod.linux import oci, processes, trees
from warmpod.linux.oci import Spec
from warmpod.linux.syscalls import closing, make_node, open_beneath, open_in_root
from warmpod.snapshot.manifest import GpuState

# NVIDIA's createContainer hooks write these two. No hook of that kind runs on a restore.
_BY_PATH = "dev/dri/by-path"
_LINK_ARGUMENT = re.compile(rf"(\.\./\w+)::/{_BY_PATH}/([\w:.-]+)")
_PROFILE = "etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
_VISIBLE_MASK = re.compile(rb'(?<="EGLVisibleDGPUDevices",)0x[0-9a-f]+')


class Change:
    def __init__(self, saved: GpuState, spec: Spec, rootfs: str, init: int) -> None:
        self._spec, self._rootfs, self._init = spec, rootfs, init
        self._saved = {*saved.paths, *(gpu.device for gpu in saved.gpus)}
        self._own = devices.gpu_paths(oci.paths(spec))
        paths = self._own | devices.driver_nodes(oci.paths(spec))
        self._nodes = [node for node in spec["linux"]["devices"] if node["path"] in paths]

    @contextmanager
    def made(self) -> Iterator[None]:
        """A restore needs both the old and the new nodes. The cgroup allows only the new."""
        with closing(processes.root(self._init)) as root:
            for node in self._nodes:
                _make(root, node)
            yield
            if self._own == self._saved:
                return
            # Through the node's view as well, where the root filesystem is never read-only.
            with closing(os.open(self._rootfs, os.O_PATH)) as writable:
                for path in self._saved - self._own:
                    _remove(root if path.startswith("/dev/") else writable, path)
                self._renew_profile(writable)
            self._renew_links(root)

    def _renew_profile(self, root: int) -> None:
        status = trees.status_of(root, _PROFILE)
        if status is None or not stat.S_ISREG(status.st_mode):
            return
        cuda = devices.nodes(self._own)
        mask = sum(1 << node["minor"] for node in self._nodes if node["path"] in cuda)
        with open(open_beneath(root, _PROFILE, os.O_RDWR), "r+b") as file:
            text = _VISIBLE_MASK.sub(hex(mask).encode(), file.read(1 << 16))
            file.seek(0)
            file.truncate(file.write(text))

    def _renew_links(self, root: int) -> None:
        if trees.status_of(root, _BY_PATH) is None:
            return
        hooks = (self._spec.get("hooks") or {}).get("createContainer") or []
        words = (word for hook in hooks for word in hook.get("args", []))
        with closing(open_beneath(root, _BY_PATH, os.O_RDONLY | os.O_DIRECTORY)) as folder:
            for name in os.listdir(folder):
                os.unlink(name, dir_fd=folder)
            for link in filter(None, map(_LINK_ARGUMENT.fullmatch, words)):
                with suppress(FileExistsError):
                    os.symlink(link[1], link[2], dir_fd=folder)


def _make(root: int, node: dict[str, Any]) -> None:
    parent, name = os.path.split(node["path"].lstrip("/"))
    mode = stat.S_IFCHR | stat.S_IMODE(node.get("fileMode", 0o666))
    number = os.makedev(node["major"], node["minor"])
    with closing(open_beneath(root, parent, os.O_PATH | os.O_DIRECTORY)) as folder:
        with suppress(FileNotFoundError):
            if os.lstat(name, dir_fd=folder).st_rdev == number:
                return
            # The kernel gave the device another number on the node where the snapshot was made.
            os.unlink(name, dir_fd=folder)
        make_node(folder, name, mode, number)
        os.chown(name, node.get("uid", 0), node.get("gid", 0), dir_fd=folder, follow_symlinks=False)


def _remove(root: int, path: str) -> None:
    parent, name = os.path.split(path)
    with (
        suppress(FileNotFoundError),
        closing(open_in_root(root, parent, os.O_PATH | os.O_DIRECTORY)) as folder,
    ):
        os.unlink(name, dir_fd=folder)
