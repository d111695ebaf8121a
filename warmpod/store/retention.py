"""Find the snapshots whose namespace is deleted or whose Secret has changed, and old saves."""

import functools
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import msgspec

from warmpod.api.settings import Settings
from warmpod.kube import facts
from warmpod.kube.api import Api, ApiError
from warmpod.linux import atomicfile
from warmpod.snapshot.manifest import Manifest, NamespaceBindings, Save
from warmpod.snapshot.ondisk import Snapshot
from warmpod.store.gc import Removal, Why
from warmpod.store.local import Store


class Holding(msgspec.Struct, frozen=True):
    """What must be known of a snapshot to judge it."""

    id: str
    namespace: str
    created: float = 0
    ties: NamespaceBindings = NamespaceBindings()
    is_pinned: bool = False
    save: Save | None = None


def of(snapshot_id: str, namespace: str, manifest: Manifest | None, pinned: bool) -> Holding:
    if manifest is None:
        return Holding(snapshot_id, namespace)
    return Holding(
        snapshot_id,
        namespace,
        manifest.created,
        manifest.ties or NamespaceBindings(),
        pinned,
        manifest.save,
    )


class Judge:
    """For one round. Raises ApiError unless the API server answers."""

    def __init__(self, api: Api, reads_secrets: bool) -> None:
        self._api, self._reads_secrets = api, reads_secrets
        self.cluster = facts.cluster(api.get)
        self.namespace = functools.cache(self._namespace)
        self._secret = functools.cache(self._read_secret)
        self.living: set[str] = set()

    def unwanted(self, holdings: Sequence[Holding], known: Collection[str] = ()) -> dict[str, Why]:
        """By id. One that names no cluster is judged only if its namespace is among `known`."""
        ours = [h for h in holdings if h.ties.cluster == self.cluster]
        unmarked = [h for h in holdings if not h.ties.cluster and self._is_orphan(h)]
        found = {h.id: Why.NAMESPACE for h in unmarked if h.namespace in known}
        found |= {h.id: Why.NAMESPACE for h in ours if self._is_orphan(h)}
        ours = sorted((h for h in ours if h.id not in found), key=lambda h: h.created)
        newest = {(h.namespace, key): value for h in ours for key, value in _known_secrets(h)}
        for holding in (h for h in ours if not h.is_pinned):
            for key, value in _known_secrets(holding):
                now = self._secret(holding.namespace, key.partition("/")[0])
                if value != (newest[holding.namespace, key] if now is None else now.get(key)):
                    found[holding.id] = Why.SECRET
        for holding in (h for h in holdings if h.id not in found and not h.is_pinned):
            if holding.save and (why := self._why_unwanted(holding.save, holding.ties)):
                found[holding.id] = why
        return found

    def _why_unwanted(self, save: Save, ties: NamespaceBindings) -> Why | None:
        if time.time() > save.expires:
            return Why.EXPIRED
        is_ours = ties.cluster == self.cluster
        is_orphan = is_ours and facts.is_deleted(self._api.get, save.owner_path, save.owner_uid)
        return Why.OWNER if is_orphan else None

    def _is_orphan(self, holding: Holding) -> bool:
        now, then = self.namespace(holding.namespace), holding.ties.namespace_uid
        return now is None or bool(now and then and now != then)

    def _namespace(self, name: str) -> str | None:
        if (uid := facts.living_namespace(self._api, name)) is not None:
            self.living.add(name)
        return uid

    def _read_secret(self, namespace: str, name: str) -> dict[str, str] | None:
        """A node may read a Secret only while one of its pods uses it."""
        with suppress(ApiError):
            return facts.secret(self._api.get, namespace, name) if self._reads_secrets else None
        return None


def _known_secrets(holding: Holding) -> list[tuple[str, str]]:
    return [(key, value) for key, value in holding.ties.secrets.items() if value]


def enforce(
    settings: Settings, judge: Judge, held: Sequence[tuple[Snapshot, Holding]], dry_run: bool
) -> list[tuple[Snapshot, Why]]:
    """In the node's own store. A running container does not need its snapshot."""
    # Snapshots of earlier releases name no cluster, and may have been imported from another.
    path = os.path.join(settings.state_dir, "namespaces.json")
    known = atomicfile.read_if_sound(path, set[str]) or set()
    unwanted = judge.unwanted([holding for _, holding in held], known)
    found = [(snapshot, unwanted[snapshot.id]) for snapshot, _ in held if snapshot.id in unwanted]
    if dry_run:
        return found
    store = Store(settings.store_dir)
    removed = [(snapshot, why) for snapshot, why in found if store.remove(snapshot, wait=False)]
    for name in store.namespaces():
        if judge.namespace(name) is None:
            store.forget_namespace(name)
    gone = {snapshot.id for snapshot, _ in removed}
    left = {holding.namespace for _, holding in held if holding.id not in gone}
    if (now := left & (known | judge.living)) != known:
        with suppress(OSError):
            atomicfile.write(path, now)
    return removed


def collect(settings: Settings, judge: Judge, dry_run: bool) -> list[Removal]:
    held, sizes = [], {}
    for found in Store(settings.store_dir).each():
        sizes[found.id] = found.manifest.size if found.manifest else 0
        holding = of(found.id, found.namespace, found.manifest, found.is_pinned)
        held.append((msgspec.structs.replace(found, manifest=None), holding))
    return [Removal(s, why, sizes[s.id]) for s, why in enforce(settings, judge, held, dry_run)]
