"""A container's bind mounts, sorted by what a snapshot must do about each."""

import os
from collections.abc import Sequence
from enum import Enum
from fnmatch import fnmatchcase

import msgspec

from warmpod.linux import mounts


class VolumeKind(Enum):
    # Made afresh for each pod, and a restored container simply gets the new one.
    PER_POD = "per-pod"
    # ConfigMaps, Secrets and projections of them. The content is in the fingerprint.
    CONFIG = "config"
    # These two die with the pod, so what the container wrote there is in the snapshot.
    EMPTY_DIR = "emptyDir"
    SHM = "shm"
    # Everything else. The files that the container read must be unchanged.
    PERSISTENT = "persistent"


class Volume(msgspec.Struct, frozen=True):
    destination: str
    source: str
    kind: VolumeKind
    read_only: bool = False
    # Its name in the pod's spec, where the kubelet's path shows it.
    name: str = ""

    @property
    def is_scratch(self) -> bool:
        return self.kind in (VolumeKind.EMPTY_DIR, VolumeKind.SHM) and not self.read_only

    @property
    def is_kubelets(self) -> bool:
        return self.kind in (VolumeKind.CONFIG, VolumeKind.PER_POD)

    def inside(self, relative: str) -> str:
        return os.path.normpath(os.path.join(self.destination, relative))


def mounts_below(volumes: Sequence[Volume]) -> dict[str, dict[str, str]]:
    """By destination: the relative path and flags of each of the node's mounts below a volume."""
    sources = {v.destination: os.path.realpath(v.source) for v in volumes if not v.is_kubelets}
    found = mounts.below(sources.values())
    return {v.destination: found.get(sources.get(v.destination, ""), {}) for v in volumes}


def is_ignored(path: str, patterns: tuple[str, ...]) -> bool:
    """Whether warmpod.io/ignore-paths covers this path in the container."""
    return any(fnmatchcase(path, p) or fnmatchcase(path, f"{p}/*") for p in patterns)
