"""The store as the proxy uses it: find a snapshot, and keep score of the ones that fail."""

import functools
import time

from msgspec.structs import replace

from warmpod.api.annotations import Annotations
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy.planning import choice
from warmpod.gpu import gpu_state
from warmpod.lifecycle.plan import CapturePlan, KeyedPlan, RestorePlan
from warmpod.snapshot import fingerprint, ondisk, tolerances
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Layout, Snapshot
from warmpod.store import backoff, freshness, gc, incoming, local
from warmpod.store.local import Store


class Catalog:
    """Every method may wait for a disk."""

    def __init__(self, settings: Settings, secret: bytes) -> None:
        self._settings, self._secret = settings, secret
        self.store = Store(settings.store_dir)

    def choose(self, request: Annotations, plan: KeyedPlan) -> Snapshot | Outcome:
        names = (plan.container.pod.namespace, plan.container.name)
        folders = [
            plan.fingerprint.workload,
            fingerprint.portable_digest(plan.fingerprint.portable_key, self._secret),
            fingerprint.portable_digest(
                tolerances.rigid(plan.fingerprint.portable_key), self._secret
            ),
        ]
        fields = plan.fingerprint.former_fields
        # The devices' fields changed in an earlier release than the others.
        later = {name: value for name, value in fields.items() if not name.startswith("device ")}
        for former in filter(None, (fields, later if later != fields else None)):
            folders.append(fingerprint.digest(plan.fingerprint.key | former))
            folders.append(
                fingerprint.portable_digest(plan.fingerprint.portable_key | former, self._secret)
            )
        folders += [local.ON_DEMAND] if request.source else []
        found = local.newest_first(s for name in folders for s in self.store.find(*names, name))
        changed = functools.partial(self._changed_file, plan)
        chosen = choice.choose(request, plan, found, changed)
        if isinstance(chosen, Snapshot):
            return chosen
        # One of the others may have leeway for what differs. If not, the nearest explains the miss.
        seen = {snapshot.id for snapshot in found}
        others = [s for s in self.store.recent(*names) if s.manifest and s.id not in seen]
        nearest = choice.choose(request, plan, others, changed)
        return nearest if isinstance(nearest, Snapshot) or not chosen.snapshot else chosen

    def choose_incoming(
        self, request: Annotations, plan: KeyedPlan, path: str, staged: str
    ) -> Snapshot | Outcome:
        """For a snapshot of which all but the packs has been fetched."""
        with incoming.reading(path, staged) as (layout, _):
            found = ondisk.load(layout.path, plan.container.pod.namespace, plan.container.name)
            changed = functools.partial(self._changed_file, plan)
            return choice.choose(request, plan, [found], changed)

    def earlier(self, plan: KeyedPlan) -> Manifest | None:
        """The latest snapshot of the container's workload, whether or not it fits."""
        recent = self.store.recent(plan.container.pod.namespace, plan.container.name)
        manifests = (snapshot.manifest for snapshot in recent if snapshot.manifest)
        return next((manifest for manifest in manifests if choice.is_own(manifest, plan)), None)

    def require_capture_due(self, plan: KeyedPlan) -> None:
        failures = backoff.load(self._folder(plan), plan.fingerprint.host)
        backoff.require_due(failures, time.time(), plan.accept)
        if gc.lacking(self._settings):
            gc.make_room(self._settings, 0)

    def without_failed_loader(self, plan: CapturePlan) -> CapturePlan:
        """The plan, without the parallel loader if that has failed for this workload."""
        failures = backoff.load(self._folder(plan), plan.fingerprint.host)
        packs = self._settings.memory.loader and not (failures and failures.blames_loader)
        return replace(plan, capture=replace(plan.capture, packs_memory=packs))

    def record_failure(self, plan: KeyedPlan, why: str, reason: Reason | None) -> None:
        host = plan.fingerprint.host
        if reason in (Reason.GPU_FAILED, Reason.GPU_STUCK, Reason.ANSWER_DIFFERS):
            gpu_state.give_up_files(plan)
        backoff.record(self._folder(plan), host, why, time.time(), reason, plan.accept)

    def record_success(self, plan: KeyedPlan) -> None:
        backoff.clear(self._folder(plan))

    def set_aside(self, plan: RestorePlan, why: str, reason: Reason | None = None) -> None:
        """Many restored pods may fail on one snapshot. It counts once."""
        # In this order, because a fetch may be moving it.
        if any(
            local.set_aside(Layout(path), why) for path in (plan.incoming, plan.snapshot) if path
        ):
            self.record_failure(plan, why, reason)

    def _folder(self, plan: KeyedPlan) -> str:
        container = plan.container
        return self.store.workload_folder(
            container.pod.namespace, container.name, plan.fingerprint.workload
        )

    def _changed_file(self, plan: KeyedPlan, found: Snapshot) -> str | None:
        assert found.manifest
        try:
            ondisk.verify_file(found.layout, found.manifest, found.layout.inputs)
        except SnapshotError as failure:
            local.set_aside(found.layout, failure.detail)
            raise
        return freshness.first_change(
            freshness.FreshnessCheck(
                found.layout.inputs, plan.container, plan.ignore_paths, self._settings.checksums_dir
            )
        )
