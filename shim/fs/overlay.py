"""A container's writable layer."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.linux import mounts, syscalls

_FLAGS = {"ro": 1, "nosuid": 2, "nodev": 4, "noexec": 8, "noatime": 1024, "relatime": 1 << 21}
_MNT_DETACH = 2
# A folder with either of these does not show what the image has under the same name.
_REPLACES = [
    f"{ns}.overlay.{name}" for ns in ("trusted", "user") for name in ("opaque", "redirect")
]


class Overlay(msgspec.Struct, frozen=True):
    rootfs: str
    flags: int
    options: tuple[str, ...]

    @classmethod
    def at(cls, rootfs: str) -> "Overlay":
        wanted = os.path.realpath(rootfs)
        mount = next((mount for mount in mounts.newest_first() if mount.path == wanted), None)
        options = tuple(mount.options) if mount and mount.filesystem == "overlay" else ()
        if mount and any(option.startswith("upperdir=") for option in options):
            return cls(wanted, sum(_FLAGS.get(flag, 0) for flag in mount.flags), options)
        raise SnapshotError(
            Reason.NODE_NOT_SET_UP, f"{quoted(rootfs)} is not from the overlayfs snapshotter"
        )

    @property
    def upper(self) -> str:
        return self._option("upperdir")

    def _option(self, name: str) -> str:
        return next(o.partition("=")[2] for o in self.options if o.startswith(f"{name}="))

    def changes(self) -> Iterator[tuple[str, bool]]:
        """Each path that differs from the image, and whether it hides all that the image has there.

        Parents come before their children.
        """
        pending = [""]
        while pending:
            folder = pending.pop()
            for entry in list(os.scandir(os.path.join(self.upper, folder))):
                path = os.path.join(folder, entry.name)
                is_folder = stat.S_ISDIR(entry.stat(follow_symlinks=False).st_mode)
                merges = is_folder and not set(os.listxattr(entry.path)) & set(_REPLACES)
                yield path, not merges
                if merges:
                    pending.append(path)

    def reset(self, keep: list[bytes]) -> None:
        """Discard the changes. A mounted overlay's layers must not change, so it is remounted."""
        with suppress(OSError):
            syscalls.call("umount2", os.fsencode(self.rootfs), _MNT_DETACH)
        for folder, kept in ((self.upper, keep), (self._option("workdir"), [])):
            for entry in os.scandir(os.fsencode(folder)):
                if entry.name not in kept:
                    remove = shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink
                    remove(entry.path)
        # With many layers, containerd names them relative to the folder that holds them all.
        os.chdir(os.path.dirname(os.path.dirname(self.upper)))
        data = os.fsencode(",".join(o for o in self.options if o not in ("rw", "seclabel")))
        syscalls.call("mount", b"overlay", os.fsencode(self.rootfs), b"overlay", self.flags, data)
