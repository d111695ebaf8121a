"""Read and write the ledgers of lineages. lifecycle/succession.py has their rules."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Protocol

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.lifecycle import succession
from warmpod.lifecycle.succession import LedgerEntry
from warmpod.linux import atomicfile
from warmpod.transfer import crypto
from warmpod.transfer.backends import interface

_NAME = re.compile(r"ledger-[0-9a-f]{32}-\d{12}")
_TRIES = 5


class Records(Protocol):
    """The part of a SharedStore that a ledger needs."""

    remote: interface.Remote

    def read(self, name: str) -> bytes | None: ...

    def protected(self, name: str, record: object) -> bytes: ...


def latest(store: Records, lineage: str) -> LedgerEntry | None:
    # An entry is deleted once a later one has been written.
    for _ in range(_TRIES):
        if not (names := _names(store, lineage)):
            return None
        if entry := _read(store, names[-1]):
            return entry
    raise interface.unavailable(store.remote, "it lists a record that it does not have")


def append(store: Records, lineage: str, entry: LedgerEntry) -> bool:
    """False if another has written that number, or a later one."""
    name = f"ledger-{lineage}-{entry.number:012}"
    # A request that is repeated can find the record that its first attempt has made.
    if not store.remote.create(name, store.protected(name, entry)) and _read(store, name) != entry:
        return False
    # The number may have been free only because its entry has been deleted since.
    names = _names(store, lineage)
    for older in (other for other in names[:-1] if other <= name):
        # In a store that cannot delete, they only take room.
        with suppress(SnapshotError):
            store.remote.delete(older)
    return names[-1:] == [name]


def renew(store: Records, lineage: str, entry: LedgerEntry, takes_over: bool = False) -> bool:
    """Append the holder's own next entry. False if another container has taken its place."""
    # An earlier write of its own, which had been given up, may land first.
    for _ in range(_TRIES):
        before = latest(store, lineage)
        may_take_over = takes_over and not succession.is_outlived(before, entry.pod_created)
        if before and before.holder != entry.holder and not may_take_over:
            return False
        number = before.number + 1 if before else 1
        if append(store, lineage, msgspec.structs.replace(entry, number=number)):
            return True
    raise interface.unavailable(store.remote, "others keep writing to a ledger")


def sweep(store: Records, age: float, saves: Collection[str] = ()) -> None:
    """Delete old entries, except those of `saves`, which another cluster may keep for longer."""
    for name in filter(_NAME.fullmatch, store.remote.names("ledger-")):
        # It may need a key that this node lacks.
        with suppress(SnapshotError):
            entry = _read(store, name)
            if entry is None or entry.save in saves:
                continue
            if max(entry.time, entry.until) < time.time() - age:
                store.remote.delete(name)


def _names(store: Records, lineage: str) -> list[str]:
    return sorted(filter(_NAME.fullmatch, store.remote.names(f"ledger-{lineage}-")))


def _read(store: Records, name: str) -> LedgerEntry | None:
    data = store.read(name)
    try:
        return None if data is None else atomicfile.decode(data, LedgerEntry, succession.FORMAT)
    except atomicfile.Newer as error:
        raise crypto.newer(f"record {name}", error) from None
