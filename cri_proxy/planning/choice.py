"""Restore or cold, and why."""

import math
import time
from collections.abc import Callable, Sequence

import msgspec

from warmpod.api import address
from warmpod.api.annotations import DEFAULT_MAX_AGE, Annotations, Mode
from warmpod.api.errors import SnapshotError, first_few, printable, quoted
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.units import format_duration
from warmpod.lifecycle.plan import CapturePlan, KeyedPlan, Owner, Plan, kept_for_from
from warmpod.snapshot import fingerprint, hazards, tolerances
from warmpod.snapshot.host import misfits
from warmpod.snapshot.manifest import RULES, Manifest
from warmpod.snapshot.ondisk import Layout, Snapshot, SnapshotState
from warmpod.transfer.client import RemoteSnapshot

_MAX_NAMED = 4
NO_SAVE = Outcome(Event.MISS, "no earlier pod has left a save for it", Reason.NO_SNAPSHOT)
LEFT_ON_CAPTURE = "With warmpod.io/snapshot: capture, every pod of {} starts cold."
NOTHING = Outcome(Event.MISS, "this node has no snapshot of the container yet", Reason.NO_SNAPSHOT)


def choose(
    request: Annotations,
    plan: KeyedPlan,
    snapshots: Sequence[Snapshot],
    changed_file: Callable[[Snapshot], str | None],
) -> Snapshot | Outcome:
    """`snapshots` are of the same namespace and container name, newest first."""
    if request.mode is Mode.CAPTURE:
        return _miss(Reason.CAPTURE_REQUESTED, "the pod asks for a fresh capture")
    misses = []
    for snapshot in candidates(snapshots, request.source):
        if (miss := _objection(snapshot, request, plan, changed_file)) is None:
            return snapshot
        if request.source or snapshot.manifest is None or is_own(snapshot.manifest, plan):
            misses.append(miss)
    detail = f"there is no snapshot {quoted(request.source)} of this container in this namespace"
    nothing = _miss(Reason.NO_SNAPSHOT, detail) if request.source else NOTHING
    return min(misses, key=lambda miss: len(miss.differences), default=nothing)


def for_resume(chosen: Snapshot | Outcome, save_id: str, plan: KeyedPlan) -> Snapshot | Outcome:
    """`chosen` is what a pod that named the save would get."""
    if isinstance(chosen, Snapshot):
        assert chosen.manifest and chosen.manifest.save
        if chosen.manifest.save.restarted_at == plan.container.restarted_at:
            return chosen
        detail = f"`kubectl rollout restart` was run after save {save_id}"
        chosen = _miss(Reason.WORKLOAD_CHANGED, detail, chosen)
    if chosen.snapshot is None:
        return _miss(Reason.NO_SNAPSHOT, f"save {save_id} has expired, or has been removed")
    return msgspec.structs.replace(chosen, sequel=kept_for_from(save_id), is_unwanted=True)


def reported(miss: Outcome, request: Annotations, plan: Plan, notes: list[str]) -> Outcome:
    """The miss as its event gives it."""
    container = plan.container
    # It is meant for one pod, and is easily left in a template.
    is_left = request.mode is Mode.CAPTURE and bool(container.controller)
    unnamed = miss.differences[_MAX_NAMED:]
    sentences = [
        *notes,
        "A snapshot will be captured." * isinstance(plan, CapturePlan),
        f"{LEFT_ON_CAPTURE.format(printable(container.controller))} Set it to auto." * is_left,
        # Last, because the end of a long event is cut off.
        f"The other fields that differ: {', '.join(unnamed)}." * bool(unnamed),
    ]
    sequel = " ".join(filter(None, sentences))
    return msgspec.structs.replace(miss, sequel=sequel, is_unwanted=is_left or bool(request.source))


def candidates(snapshots: Sequence[Snapshot], source: str) -> list[Snapshot]:
    """Those that a pod with this warmpod.io/from may get."""
    if not source:
        return [s for s in snapshots if not (s.manifest and s.manifest.is_on_demand)]
    if not address.is_image(source):
        return [s for s in snapshots if s.is_called(source)]
    image = str(address.image(source))
    pulled = [(when, s) for s in snapshots if (when := s.images.get(image)) is not None]
    # The tag may have moved, and then only its latest snapshot is meant.
    return [max(pulled, key=lambda pair: pair[0])[1]] if pulled else []


def likely(snapshots: Sequence[Snapshot], request: Annotations, hint: str) -> Snapshot | None:
    """The one that a pod will probably get, judged before its fingerprint is known."""
    ready = (s for s in candidates(snapshots, request.source) if s.state is SnapshotState.READY)
    return next(
        (s for s in ready if request.source or (s.manifest and s.manifest.hint == hint)), None
    )


def belongs(manifest: Manifest, owner: Owner) -> bool:
    if manifest.owner is not None:
        return manifest.owner == owner.uid
    # An older release noted none. An account that is older than the snapshot was the source pod's.
    return not owner.uid or 0 < owner.created <= manifest.created


def is_own(manifest: Manifest, plan: KeyedPlan) -> bool:
    """Whether the snapshot is of the pod's own workload. Any other explains no miss."""
    controller = plan.container.controller
    if manifest.controller is not None:
        return manifest.controller == controller
    # An earlier release noted only the pod, whose name begins with its controller's.
    return not controller or manifest.donor.startswith(f"{controller.partition('/')[2]}-")


def objection_to_offer(
    offer: RemoteSnapshot, request: Annotations, plan: KeyedPlan
) -> Outcome | None:
    """Before it is fetched, so its files on volumes are not looked at."""
    manifest = offer.manifest
    if manifest.is_on_demand and not request.source:
        return NOTHING
    names = manifest.namespace, manifest.container
    snapshot = Snapshot(Layout(offer.id), *names, SnapshotState.READY, manifest)
    miss = _objection(snapshot, request, plan, lambda _: None)
    return NOTHING if miss and not request.source and not is_own(manifest, plan) else miss


def restore_time(manifest: Manifest) -> float:
    """A restore moves the same bytes as the capture's pause did once they had left the GPU."""
    return manifest.pause_seconds - manifest.phases.get("pause", 0)


def require_time(snapshot: Snapshot, seconds_left: float, share_of_call: float) -> None:
    assert snapshot.manifest
    if (needed := restore_time(snapshot.manifest)) > seconds_left:
        minutes = max(2, math.ceil(2 * needed / share_of_call / 60))
        raise SnapshotError(
            Reason.DEADLINE_TOO_SHORT,
            f"restoring snapshot {snapshot.id} may take {format_duration(needed)}, and the kubelet"
            f" leaves {format_duration(seconds_left)}; set runtimeRequestTimeout: {minutes}m"
            " in the kubelet's config",
        )


def _objection(
    snapshot: Snapshot,
    request: Annotations,
    plan: KeyedPlan,
    changed_file: Callable[[Snapshot], str | None],
) -> Outcome | None:
    name, manifest = f"snapshot {snapshot.id}", snapshot.manifest
    if manifest and not belongs(manifest, plan.fingerprint.owner):
        # Its other fields are not compared: a pod could test guesses of their values that way.
        if manifest.key.get(fingerprint.ACCOUNT) != plan.fingerprint.key.get(fingerprint.ACCOUNT):
            detail, fields = f"{fingerprint.ACCOUNT} differs from {name}", (fingerprint.ACCOUNT,)
            return Outcome(
                Event.MISS, detail, Reason.WORKLOAD_CHANGED, snapshot.id, differences=fields
            )
        detail = f"{name} is from an earlier namespace or service account of this name"
        return _miss(Reason.NO_SNAPSHOT, detail, snapshot)
    if manifest and manifest.save and not _is_its_workload(manifest, plan):
        return _miss(Reason.NO_SNAPSHOT, f"{name} is a save of another workload", snapshot)
    # The driver's version is in the paths of its mounts, which would be a poor explanation.
    drivers = {manifest.host.driver, plan.fingerprint.host.driver} - {""} if manifest else set()
    if manifest and len(drivers) < 2 and (differences := _differences(plan, manifest)):
        shown = tuple(printable(field, 120) for field in differences)
        named = first_few(shown, _MAX_NAMED)
        detail = f"{named} {'differs' if len(shown) == 1 else 'differ'} from {name}"
        return Outcome(Event.MISS, detail, Reason.WORKLOAD_CHANGED, snapshot.id, differences=shown)
    if snapshot.state is SnapshotState.DAMAGED:
        return _miss(Reason.SNAPSHOT_DAMAGED, f"{name} is damaged: {snapshot.problem}", snapshot)
    if snapshot.state is SnapshotState.NEWER:
        return _miss(Reason.SNAPSHOT_UNUSABLE, f"{name} is not used: {snapshot.problem}", snapshot)
    if snapshot.state is not SnapshotState.READY or manifest is None:
        return _miss(
            Reason.SNAPSHOT_UNUSABLE, f"{name} was set aside: {snapshot.problem}", snapshot
        )
    if not request.source and (outdated := _outdated(snapshot, manifest, request, plan)):
        return outdated
    if manifest.gpu.has_map and not plan.settings.gpu.custom_storage:
        return _miss(Reason.HOST_DIFFERS, f"{name} needs gpu.custom_storage", snapshot)
    if problems := misfits(manifest.host, plan.fingerprint.host):
        return _miss(Reason.HOST_DIFFERS, f"{name} does not fit: {'; '.join(problems)}", snapshot)
    if unsafe := hazards.refusal(manifest.audit, plan.accept):
        return _miss(Reason.UNSAFE, f"in {name}, {unsafe.detail}", snapshot)
    try:
        change = changed_file(snapshot)
    except SnapshotError as failure:
        return failure.outcome(Event.MISS, snapshot.id)
    return _miss(Reason.FILES_CHANGED, f"{change} since {name}", snapshot) if change else None


def _is_its_workload(manifest: Manifest, plan: KeyedPlan) -> bool:
    container = plan.container
    is_same_pod = bool(container.controller) or manifest.donor == container.pod.name
    return is_same_pod and manifest.controller == container.controller


def _outdated(
    snapshot: Snapshot, manifest: Manifest, request: Annotations, plan: KeyedPlan
) -> Outcome | None:
    """What only a pod that names the snapshot can want."""
    name, fetched, container = f"snapshot {snapshot.id}", manifest.fetched, plan.container
    if manifest.rules < RULES:
        detail = f"{name} is from an earlier release of warmpod, which checked less"
        return _miss(Reason.SNAPSHOT_UNUSABLE, detail, snapshot)
    if fetched:
        # A promoted snapshot is meant for another namespace's template.
        is_restarted = container.restarted_at > fetched.time
        if is_restarted if manifest.promoted_from else fetched.revision != container.revision:
            peers = first_few([printable(peer, 60) for peer in fetched.peers], _MAX_NAMED)
            detail = f"{name} holds what it fetched from {peers} under another pod template"
            # A rollout is meant to do this, so it is no warning.
            return _miss(Reason.NO_SNAPSHOT, detail, snapshot)
    most = request.max_age or (DEFAULT_MAX_AGE if fetched else math.inf)
    if time.time() - (fetched.time if fetched else manifest.created) > most:
        detail = f"{name} is more than {format_duration(most)} old"
        return _miss(Reason.SNAPSHOT_TOO_OLD, detail, snapshot)
    return None


def _differences(plan: KeyedPlan, manifest: Manifest) -> list[str]:
    ours, theirs = plan.fingerprint.key, manifest.key
    if manifest.portable_key:
        ours, theirs = plan.fingerprint.portable_key, manifest.portable_key
    kept = {} if hazards.OWN_NAME in plan.accept else manifest.kept_env
    ours = ours | dict(plan.fingerprint.former_fields.items() & theirs.items())
    fields = fingerprint.differences(ours, theirs)
    return [
        name for name in fields if not tolerances.allows(manifest.leeway, name, ours, theirs)
    ] + [f"env {name}" for name in kept if kept[name] != plan.container.identity.get(name)]


def _miss(reason: Reason, detail: str, snapshot: Snapshot | None = None) -> Outcome:
    return Outcome(Event.MISS, detail, reason, snapshot.id if snapshot else None)
