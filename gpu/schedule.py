"""Who gets room on the node's GPUs next, and who sleeps to make it. Nothing here acts."""

from collections.abc import Mapping
from typing import NamedTuple

from warmpod.lifecycle.state import GpuClaim

# What a container is taken to need if nobody knows: all that there is.
UNKNOWN = 1 << 60


class Holder(NamedTuple):
    """An awake container that is able to sleep. Times are on the monotonic clock."""

    # Bytes, by the GPU's UUID.
    held: Mapping[str, int]
    is_idle: bool
    last_used: float
    awake_since: float


class Decision(NamedTuple):
    """Container ids."""

    granted: tuple[str, ...]
    put_to_sleep: tuple[str, ...]


def decide(
    free: Mapping[str, int],
    claims: Mapping[str, GpuClaim],
    holders: Mapping[str, Holder],
    now: float,
    turn: float,
) -> Decision:
    """On each GPU, claims are served in the order of their arrival.

    Nobody who holds memory ever waits for more, so there is no deadlock. A busy holder gives way
    after `turn` seconds, so no claim starves.
    """
    taking = [claim for claim in claims.values() if claim.is_granted]
    # The GPUs on which an earlier claim still waits.
    taken: set[str] = set()
    granted: list[str] = []
    sleeping: list[str] = []
    waiting = [name for name, claim in claims.items() if not claim.is_granted]
    for name in sorted(waiting, key=lambda name: (claims[name].is_stopping, claims[name].since)):
        claim = claims[name]
        # Two cold starts may load side by side, as they would without warmpod.
        rivals = [other for other in taking if not (claim.is_cold and other.is_cold)]
        # While a granted claim takes or gives up memory, what is free there says little.
        changing = {gpu for other in rivals for gpu in other.needs} & claim.needs.keys()
        lacking = _lacking(claim, free, rivals)
        others = {
            other: holder
            for other, holder in holders.items()
            if other not in sleeping and any(holder.held.get(gpu) for gpu in lacking)
        }
        has_waited = now - claim.since >= turn
        if taken & claim.needs.keys():
            taken |= claim.needs.keys()
        elif not lacking or (claim.is_cold and not changing and _is_clear(others, has_waited)):
            granted.append(name)
            taking.append(claim)
        elif claim.is_stopping:
            continue
        elif changing:
            taken |= claim.needs.keys()
        elif claim.is_cold or _could_fit(lacking, others):
            # A cold start may well fit as it is, so it never stops a busy container.
            awake_before = now - turn if has_waited and not claim.is_cold else None
            sleeping += _giving_way(lacking, others, awake_before)
            taken |= claim.needs.keys()
    return Decision(tuple(granted), tuple(sleeping))


def _lacking(claim: GpuClaim, free: Mapping[str, int], rivals: list[GpuClaim]) -> dict[str, int]:
    lacking = {}
    for gpu, size in claim.needs.items():
        left = free[gpu] - sum(other.needs.get(gpu, 0) for other in rivals)
        if size > max(0, left):
            lacking[gpu] = size - left
    return lacking


def _is_clear(holders: Mapping[str, Holder], has_waited: bool) -> bool:
    """Whether a cold start has all the room that it is going to get."""
    return all(has_waited and not holder.is_idle for holder in holders.values())


def _could_fit(lacking: Mapping[str, int], holders: Mapping[str, Holder]) -> bool:
    """A claim that could not is passed over, and nobody sleeps for it in vain."""
    return all(
        sum(holder.held.get(gpu, 0) for holder in holders.values()) >= size
        for gpu, size in lacking.items()
    )


def _giving_way(
    lacking: Mapping[str, int], holders: Mapping[str, Holder], awake_before: float | None
) -> list[str]:
    """Idle holders, the least recently used first. Then busy ones that have had their turn."""
    idle = [name for name, holder in holders.items() if holder.is_idle]
    busy = [
        name
        for name, holder in holders.items()
        if not holder.is_idle and awake_before is not None and holder.awake_since <= awake_before
    ]
    idle.sort(key=lambda name: holders[name].last_used)
    busy.sort(key=lambda name: holders[name].awake_since)
    left, chosen = dict(lacking), []
    for name in (*idle, *busy):
        held = holders[name].held
        if any(size > 0 and held.get(gpu) for gpu, size in left.items()):
            chosen.append(name)
            left = {gpu: size - held.get(gpu, 0) for gpu, size in left.items()}
    return chosen
