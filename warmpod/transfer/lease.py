"""Elects one donor for the cluster, with nothing but records that can be made only once.

Time is cut into slots of half a lease. The donor's node owns the record of the present slot and
of the next, and keeps one ahead. When it stops, its lease runs out by itself.
"""

import time
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.transfer.refs import Ref
from warmpod.transfer.shared import SharedStore


class Holder(msgspec.Struct, frozen=True):
    node: str
    # Two nodes may have one hostname.
    token: str


class Lease:
    def __init__(self, shared: SharedStore, ref: Ref, holder: Holder, seconds: float) -> None:
        self._shared, self._holder = shared, holder
        self._name = shared.keys[0].hide(f"lease {ref.digest}")
        self._slot = seconds / 2
        # The records that name this node, and whether this lease is what made each.
        self._owned: dict[str, bool] = {}

    @property
    def renewal_period(self) -> float:
        return self._slot / 4

    def claim(self) -> Holder | None:
        """Takes or renews the lease. Returns whoever has it instead."""
        now = int(time.time() // self._slot)
        # In this order: of two who start on either side of a slot's end, the later one wins.
        for slot in (now, now + 1):
            name = f"lease-{slot * self._slot:.0f}-{slot % 4}{self._name}"
            if name not in self._owned:
                is_new = self._shared.remote.create(
                    name, self._shared.protected(name, self._holder)
                )
                if not is_new and (holder := self._other_holder(name)):
                    return holder
                self._owned[name] = is_new
        self._give_up(list(self._owned)[:-2])
        return None

    def release(self) -> None:
        self._give_up(list(self._owned)[::-1])

    def _other_holder(self, name: str) -> Holder | None:
        try:
            data = self._shared.read(name)
        except SnapshotError as failure:
            if failure.reason is Reason.STORE_UNAVAILABLE:
                raise
            # A record that cannot be authenticated holds nobody back.
            return None
        holder = msgspec.json.decode(data, type=Holder) if data else Holder("another node", "")
        return None if holder == self._holder else holder

    def _give_up(self, names: list[str]) -> None:
        for name in names:
            if self._owned.pop(name):
                # In a store that cannot delete, the record just goes out of date.
                with suppress(SnapshotError):
                    self._shared.remote.delete(name)
