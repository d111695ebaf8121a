"""What is in the node's store, for a process that asks often. It rereads only what has changed."""

import os
import re
import threading
from contextlib import suppress
from typing import NamedTuple

import msgspec

from warmpod.api.errors import printable
from warmpod.kube.objects import Listed
from warmpod.snapshot import ondisk
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Snapshot
from warmpod.store import retention
from warmpod.store.local import Store


class Entry(NamedTuple):
    # Without its manifest, of which thousands would not fit in the proxy's memory.
    snapshot: Snapshot
    listed: Listed
    holding: retention.Holding
    # Every note on a snapshot is renamed into its folder, which changes this.
    stamp: int


class Index:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._entries: dict[str, Entry] = {}

    def read(self) -> list[Entry]:
        with self._lock:
            now = {}
            for place in self._store.places():
                with suppress(FileNotFoundError):
                    known, stamp = self._entries.get(place[0]), os.stat(place[0]).st_mtime_ns
                    now[place[0]] = known if known and known.stamp == stamp else _read(place, stamp)
            self._entries = now
            return list(now.values())


def _read(place: tuple[str, str, str], stamp: int) -> Entry:
    found = ondisk.load(*place)
    holding = retention.of(found.id, found.namespace, found.manifest, found.is_pinned)
    return Entry(msgspec.structs.replace(found, manifest=None), listed(found), holding, stamp)


def workload_of(manifest: Manifest) -> str:
    # Jobs whose names differ only in a time share their snapshots, but not their saves.
    if manifest.save and (job := re.search("/jobs/([^/]+)/status$", manifest.save.owner_path)):
        return printable(f"Job/{job[1]}", 300)
    return printable(manifest.controller or f"Pod/{manifest.donor}", 300)


def listed(found: Snapshot) -> Listed:
    """Without its count of restores."""
    brief = Listed(found.id, found.container, found.state.value, is_pinned=found.is_pinned)
    if (manifest := found.manifest) is None:
        return brief
    return msgspec.structs.replace(
        brief,
        workload=workload_of(manifest),
        image=printable(manifest.image),
        size=manifest.size,
        created=int(manifest.created),
        last_used=int(found.last_used) if os.path.exists(found.layout.last_restore) else 0,
        name=manifest.name,
        is_save=manifest.save is not None,
        labels=manifest.labels,
    )
