"""How much of the disk the node's snapshots take."""

import os
from collections import Counter
from contextlib import suppress

import msgspec

from warmpod.api.settings import Settings
from warmpod.snapshot.ondisk import SnapshotState
from warmpod.store.local import Store


class DiskUse(msgspec.Struct, frozen=True):
    # By state.
    snapshots: dict[str, int]
    bytes: int
    free_bytes: int
    min_free_bytes: int
    capacity_bytes: int


def measure(settings: Settings) -> DiskUse:
    states = Counter(found.state for found in Store(settings.store_dir).each())
    # By inode, because snapshots share packs through hard links.
    blocks = {}
    for folder, _, names in os.walk(settings.store_dir):
        for name in names:
            with suppress(FileNotFoundError):
                file = os.lstat(os.path.join(folder, name))
                blocks[file.st_ino] = file.st_blocks
    disk = os.statvfs(nearest_folder(settings.store_dir))
    capacity = disk.f_blocks * disk.f_frsize
    return DiskUse(
        snapshots={state.value: states[state] for state in SnapshotState},
        bytes=sum(blocks.values()) * 512,
        free_bytes=disk.f_bavail * disk.f_frsize,
        min_free_bytes=settings.store.min_free.on(capacity),
        capacity_bytes=capacity,
    )


def nearest_folder(path: str) -> str:
    """The nearest folder that exists, on whose disk `path` will be made."""
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path
