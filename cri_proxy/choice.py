"""Restore or cold, and why."""

import math
from collections.abc import Callable, Sequence

from warmpod import key
from warmpod.annotations import Mode, Request
from warmpod.errors import Refusal, first_few, printable, quoted
from warmpod.host import Host, misfits
from warmpod.reasons import Event, Outcome, Reason
from warmpod.snapshot import Snapshot, State
from warmpod.units import format_duration

_MAX_NAMED = 4


def choose(
    request: Request,
    fields: key.Key,
    host: Host,
    snapshots: Sequence[Snapshot],
    changed_file: Callable[[Snapshot], str | None],
) -> Snapshot | Outcome:
    """`snapshots` are of the same namespace and container name, newest first."""
    if request.mode is Mode.CAPTURE:
        return _miss(Reason.CAPTURE_REQUESTED, "the pod asks for a fresh capture")
    if request.source:
        snapshots = [s for s in snapshots if s.id.startswith(request.source.lower())]
        if not snapshots:
            where = "for this container in this namespace on this node"
            return _miss(
                Reason.NO_SNAPSHOT, f"there is no snapshot {quoted(request.source)} {where}"
            )
    misses = []
    for snapshot in snapshots:
        if (miss := _objection(snapshot, fields, host, changed_file)) is None:
            return snapshot
        misses.append(miss)
    nothing = _miss(Reason.NO_SNAPSHOT, "this node has no snapshot of the container yet")
    return min(misses, key=lambda miss: len(miss.differences), default=nothing)


def require_time(snapshot: Snapshot, seconds_left: float, share_of_call: float) -> None:
    """A restore moves the same bytes as the donor's pause did once they had left the GPU."""
    assert snapshot.manifest
    needed = snapshot.manifest.pause_seconds - snapshot.manifest.phases.get("pause", 0)
    if needed > seconds_left:
        minutes = max(2, math.ceil(2 * needed / share_of_call / 60))
        raise Refusal(
            Reason.DEADLINE_TOO_SHORT,
            f"restoring snapshot {snapshot.id} may take {format_duration(needed)}, and the kubelet"
            f" leaves {format_duration(seconds_left)}; set runtimeRequestTimeout: {minutes}m"
            " in the kubelet's config",
        )


def _objection(
    snapshot: Snapshot, fields: key.Key, host: Host, changed_file: Callable[[Snapshot], str | None]
) -> Outcome | None:
    name, manifest = f"snapshot {snapshot.id}", snapshot.manifest
    if manifest and (differences := key.differences(fields, manifest.key)):
        shown = tuple(printable(field, 120) for field in differences)
        named = first_few(shown, _MAX_NAMED)
        detail = f"{named} {'differs' if len(shown) == 1 else 'differ'} from {name}"
        return Outcome(Event.MISS, detail, Reason.WORKLOAD_CHANGED, snapshot.id, differences=shown)
    if snapshot.state is State.DAMAGED:
        return _miss(Reason.SNAPSHOT_DAMAGED, f"{name} is damaged: {snapshot.problem}", snapshot)
    if snapshot.state is State.NEWER:
        return _miss(Reason.SNAPSHOT_UNUSABLE, f"{name} is not used: {snapshot.problem}", snapshot)
    if snapshot.state is not State.READY or manifest is None:
        return _miss(
            Reason.SNAPSHOT_UNUSABLE, f"{name} was set aside: {snapshot.problem}", snapshot
        )
    if problems := misfits(manifest.host, host):
        return _miss(Reason.HOST_DIFFERS, f"{name} does not fit: {'; '.join(problems)}", snapshot)
    try:
        change = changed_file(snapshot)
    except Refusal as refusal:
        return refusal.outcome(Event.MISS, snapshot.id)
    return _miss(Reason.FILES_CHANGED, f"{change} since {name}", snapshot) if change else None


def _miss(reason: Reason, detail: str, snapshot: Snapshot | None = None) -> Outcome:
    return Outcome(Event.MISS, detail, reason, snapshot.id if snapshot else None)
