"""Take the snapshots of deleted namespaces and changed Secrets out of the shared store."""

import os
import time
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.linux import atomicfile
from warmpod.store import retention
from warmpod.store.gc import Why
from warmpod.store.retention import Holding, Judge
from warmpod.transfer.shared import SharedStore


def is_due(shared: SharedStore, cluster: str, period: float) -> bool:
    """One node of a cluster in each period is enough. Two that ask at once both do the work."""
    name = f"swept-{shared.keys[0].keyed_hash(cluster)}"
    with suppress(SnapshotError):
        if (data := shared.read(name)) and abs(time.time() - msgspec.json.decode(data)) < period:
            return False
    shared.write(name, time.time())
    return True


def enforce(
    settings: Settings, shared: SharedStore, judge: Judge, dry_run: bool = False
) -> list[tuple[Holding, Why]]:
    holdings = _holdings(settings, shared)
    unwanted = judge.unwanted(holdings)
    for name in () if dry_run else unwanted:
        shared.remove(name)
    return [(holding, unwanted[holding.id]) for holding in holdings if holding.id in unwanted]


def _holdings(settings: Settings, shared: SharedStore) -> list[Holding]:
    """A snapshot never changes, so a node reads each descriptor once."""
    path = os.path.join(settings.state_dir, "shared-index.json")
    known, now = atomicfile.read_if_sound(path, dict[str, Holding]) or {}, {}
    for name in shared.ids():
        try:
            if name in known:
                now[name] = known[name]
            elif found := shared.descriptor(name):
                now[name] = retention.of(name, found.manifest.namespace, found.manifest, False)
        except SnapshotError as failure:
            if failure.reason is Reason.STORE_UNAVAILABLE:
                raise
    if now != known:
        with suppress(OSError):
            atomicfile.write(path, now)
    return list(now.values())
