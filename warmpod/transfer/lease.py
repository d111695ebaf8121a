"""Elects the one node that captures a workload, using records that can be created only once.

Time is cut into slots of half a lease. The holder owns the records of the current slot and the
next. If it stops renewing, its lease expires.
"""

import time
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.transfer.refs import Ref
from warmpod.transfer.shared import SharedStore


class LeaseHolder(msgspec.Struct, frozen=True):
    node: str
    # Two nodes may have one hostname.
    token: str
    # When its capture began. Other nodes judge by that whether to wait for the snapshot.
    since: float = 0


class Lease:
    def __init__(self, shared: SharedStore, ref: Ref, holder: LeaseHolder, seconds: float) -> None:
        self._shared, self._holder = shared, holder
        self._name = shared.keys[0].keyed_hash(f"lease {ref.digest}")
        self._slot = seconds / 2
        # The records that name this node, and whether this object created each.
        self._owned: dict[str, bool] = {}

    @property
    def renewal_period(self) -> float:
        return self._slot / 4

    def claim(self) -> LeaseHolder | None:
        """Takes or renews the lease. Returns the holder if it is another node."""
        now = int(time.time() // self._slot)
        # In this order: of two who start on either side of a slot's end, the later one wins.
        for slot in (now, now + 1):
            name = f"lease-{slot * self._slot:.0f}-{slot % 4}{self._name}"
            if name not in self._owned:
                record = self._shared.protected(name, self._holder)
                is_new = self._shared.remote.create(name, record)
                if not is_new and (holder := self._other_holder(name)):
                    return holder
                self._owned[name] = is_new
        self._delete(list(self._owned)[:-2])
        return None

    def release(self) -> None:
        self._delete(list(self._owned)[::-1])

    def _other_holder(self, name: str) -> LeaseHolder | None:
        try:
            data = self._shared.read(name)
        except SnapshotError as failure:
            if failure.reason is Reason.STORE_UNAVAILABLE:
                raise
            # A record that cannot be authenticated blocks no node.
            return None
        holder = (
            msgspec.json.decode(data, type=LeaseHolder) if data else LeaseHolder("another node", "")
        )
        is_ours = (holder.node, holder.token) == (self._holder.node, self._holder.token)
        return None if is_ours else holder

    def _delete(self, names: list[str]) -> None:
        for name in names:
            if self._owned.pop(name):
                # In a store that cannot delete, the record just goes out of date.
                with suppress(SnapshotError):
                    self._shared.remote.delete(name)
