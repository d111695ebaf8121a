"""Keep the node's store within its limits."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_size
from warmpod.lifecycle.state_dir import StateDir
from warmpod.snapshot.ondisk import Snapshot, SnapshotState
from warmpod.store.local import Store

# A snapshot that has just come is about to be used, though no plan names it yet.
_GRACE = 10


class Why(Enum):
    EXPIRED = "expired"
    QUOTA = "over store.max_size"
    FLOOR = "under store.min_free"
    NAMESPACE = "namespace deleted"
    SECRET = "Secret changed"
    OWNER = "owner deleted"


class Item(msgspec.Struct, frozen=True):
    snapshot: Snapshot
    last_used: float
    # Sizes by inode, because snapshots share packs.
    files: dict[int, int]
    # Pinned, in use, a newer release's, or the only copy of a save.
    is_kept: bool


class Limits(msgspec.Struct, frozen=True):
    unused_since: float = 0
    # Bytes that the snapshots may take, or None, and bytes that the disk lacks.
    most: int | None = None
    lacking: int = 0


class Removal(msgspec.Struct, frozen=True):
    snapshot: Snapshot
    why: Why
    freed: int


def choose(items: Sequence[Item], limits: Limits) -> tuple[list[Removal], Why | None]:
    """What to remove, and a limit that is still passed then. Those of no use go first."""
    holders = Counter(inode for item in items for inode in item.files)
    total, freed, removals = disk_use(items), 0, []

    def pressure() -> Why | None:
        if limits.most is not None and total - freed > limits.most:
            return Why.QUOTA
        return Why.FLOOR if freed < limits.lacking else None

    def rank(item: Item) -> tuple[bool, bool, float]:
        is_fresh = item.last_used >= limits.unused_since
        return is_fresh, item.snapshot.state is SnapshotState.READY, item.last_used

    for item in sorted((item for item in items if not item.is_kept), key=rank):
        if not (why := Why.EXPIRED if item.last_used < limits.unused_since else pressure()):
            break
        holders.subtract(item.files.keys())
        gain = sum(size for inode, size in item.files.items() if not holders[inode])
        freed += gain
        removals.append(Removal(item.snapshot, why, gain))
    return removals, pressure()


def disk_use(items: Sequence[Item]) -> int:
    return sum({inode: size for item in items for inode, size in item.files.items()}.values())


def survey(settings: Settings) -> list[Item]:
    used, now = in_use(settings), time.time()
    return [
        Item(
            # Ten thousand manifests would not fit in a shim's memory.
            msgspec.structs.replace(found, manifest=None),
            last_used := found.last_used,
            _files(found.layout.path),
            found.is_pinned
            or bool(found.manifest and found.manifest.save and not found.manifest.save.is_shared)
            or found.state is SnapshotState.NEWER
            or found.layout.path in used
            or (os.path.exists(found.layout.arrival) and 0 <= now - last_used < _GRACE),
        )
        for found in Store(settings.store_dir).each()
    ]


def collect(settings: Settings, dry_run: bool = False) -> list[Removal]:
    life = settings.store.expire_after
    limits = msgspec.structs.replace(
        _limits(settings, 0), unused_since=time.time() - life if life else 0
    )
    removals, _ = choose(survey(settings), limits)
    if dry_run:
        return removals
    store = Store(settings.store_dir)
    store.sweep()
    store.prune(limits.unused_since)
    return _remove(settings, removals)


def make_room(settings: Settings, size: int) -> None:
    """For `size` more bytes. It removes nothing unless that is enough. Raises DISK_FULL."""
    limits = _limits(settings, size)
    if limits.most is not None or limits.lacking:
        removals, passed = choose(survey(settings), limits)
        if passed is Why.QUOTA:
            raise SnapshotError(
                Reason.DISK_FULL,
                f"{format_size(size)} more would pass store.max_size, which is"
                f" {format_size(settings.store.max_size)}, and the rest are pinned or in use",
            )
        if passed is None:
            _remove(settings, removals)
    Store(settings.store_dir).require_room(size, settings.store.min_free)


def lacking(settings: Settings, size: int = 0) -> int:
    """The bytes by which the disk would be under its floor, with `size` more on it."""
    os.makedirs(settings.store_dir, mode=0o700, exist_ok=True)
    disk = os.statvfs(settings.store_dir)
    keep = settings.store.min_free.on(disk.f_blocks * disk.f_frsize)
    return max(0, keep + size - disk.f_bavail * disk.f_frsize)


def _limits(settings: Settings, size: int) -> Limits:
    most = settings.store.max_size - size if settings.store.max_size else None
    return Limits(most=most, lacking=lacking(settings, size))


def _remove(settings: Settings, removals: list[Removal]) -> list[Removal]:
    """A survey of many snapshots takes a while, so each is looked at once more."""
    store, used = Store(settings.store_dir), in_use(settings)
    return [
        removal
        for removal in removals
        if removal.snapshot.layout.path not in used and not removal.snapshot.is_pinned
        if store.remove(removal.snapshot, wait=False)
    ]


def in_use(settings: Settings) -> set[str]:
    """Those of this node's containers. The kubelet may keep an exited one for minutes."""
    paths: set[str] = set()
    for folder in StateDir.all(settings):
        with suppress(OSError, ValueError):
            paths.add(folder.snapshot_in_use())
    return paths


def _files(path: str) -> dict[int, int]:
    found = {}
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(folder, name))
                found[status.st_ino] = status.st_size
    return found
