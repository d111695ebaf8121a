"""Decides whether a container may be captured, and has its capture begin."""

import asyncio
from dataclasses import dataclass

import msgspec

from warmpod.api.admin import Demand
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy.captures import Capture, Captures
from warmpod.cri_proxy.planning import describe
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.planning.describe import ContainerInfo
from warmpod.cri_proxy.pushes import Pushes, Term
from warmpod.lifecycle import history
from warmpod.lifecycle.plan import Container, Plan, StateDir
from warmpod.linux import atomicfile
from warmpod.snapshot.volumes import VolumeKind

replace = msgspec.structs.replace


@dataclass
class Donors:
    settings: Settings
    secret: bytes
    catalog: Catalog
    captures: Captures
    sharing: Pushes

    async def appoint(
        self, folder: StateDir, subject: ContainerInfo, plan: Plan, can_elect: bool
    ) -> Capture:
        """For a container that is about to start. Raises SnapshotError."""
        assert plan.capture
        self._require_clean_start(subject, plan.container)
        await asyncio.to_thread(self.catalog.require_capture_due, plan)
        packs = await asyncio.to_thread(self.catalog.may_pack_memory, plan)
        plan = replace(plan, capture=replace(plan.capture, packs_memory=packs))
        self._require_no_rival(plan)
        term = await self.sharing.elect(plan) if can_elect else None
        # Nothing is awaited between this look and the capture's beginning.
        self._require_no_rival(plan)
        atomicfile.write(folder.plan, plan)
        return self._begin(folder, subject, Capture(plan, subject.vital_commands), term)

    async def on_demand(
        self, folder: StateDir, subject: ContainerInfo, plan: Plan, name: str
    ) -> Capture:
        """For a container that is running. Raises SnapshotError."""
        subject = await asyncio.to_thread(describe.injected, subject, folder)
        again = await asyncio.to_thread(describe.with_key, subject, plan, self.secret)
        if not plan.portable_key or again.workload != plan.workload:
            what = "a ConfigMap or Secret has changed" if plan.portable_key else "it got no key"
            raise SnapshotError(
                Reason.RESTARTED, f"{what} since the container started; use a new pod"
            )
        self._require_no_rival(plan)
        assert again.capture
        order = replace(again.capture, warmup=None, packs_memory=self.settings.memory.loader)
        atomicfile.write(folder.demand, Demand(order, name))
        return self._begin(
            folder, subject, Capture(plan, subject.vital_commands, is_on_demand=True), None
        )

    def _begin(
        self, folder: StateDir, subject: ContainerInfo, capture: Capture, term: Term | None
    ) -> Capture:
        async def is_current() -> bool:
            again = await asyncio.to_thread(describe.with_key, subject, capture.plan, self.secret)
            return again.workload == capture.plan.workload

        self.sharing.follow(capture.ending, term)
        self.captures.begin(folder, capture, is_current)
        return capture

    def _require_no_rival(self, plan: Plan) -> None:
        if rival := self.captures.rival(plan):
            raise rival

    def _require_clean_start(self, subject: ContainerInfo, container: Container) -> None:
        if container.ready is None:
            raise SnapshotError(Reason.NO_READY_SIGNAL, "nothing tells when the container is ready")
        if not container.attempt:
            return
        shares = subject.pod is not None and subject.pod.has_company
        if shares or any(volume.kind is VolumeKind.EMPTY_DIR for volume in container.volumes):
            detail = "after a restart, the pod's emptyDir or its other containers may hold requests"
            raise SnapshotError(Reason.RESTARTED, detail)
        past = history.read(self.settings, str(container.pod))
        entries = past.entries if past and past.uid == container.pod.uid else ()
        if Event.NOT_CAPTURED in (
            e.outcome.event for e in entries if e.container == container.name
        ):
            # The gate itself may be why it restarted, and must not do that again.
            raise SnapshotError(
                Reason.RESTARTED, "its last run in this pod was not captured either"
            )
