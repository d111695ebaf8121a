"""Decides whether a container may be captured, and has its capture begin."""

import asyncio
from dataclasses import dataclass

import msgspec

from warmpod import history, records
from warmpod.cri_proxy.planning import describe
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.planning.describe import Subject
from warmpod.cri_proxy.running.captures import Capture, Captures
from warmpod.cri_proxy.stores.sharing import Sharing, Term
from warmpod.demand import Demand
from warmpod.errors import Refusal
from warmpod.plan import Container, Folder, Plan
from warmpod.reasons import Event, Reason
from warmpod.settings import Settings
from warmpod.volumes import Kind

replace = msgspec.structs.replace


@dataclass
class Donors:
    settings: Settings
    secret: bytes
    catalog: Catalog
    captures: Captures
    sharing: Sharing

    async def appoint(
        self, folder: Folder, subject: Subject, plan: Plan, can_elect: bool
    ) -> Capture:
        """For a container that is about to start. Raises Refusal."""
        assert plan.capture
        self._require_clean_start(subject, plan.container)
        await asyncio.to_thread(self.catalog.require_capture_due, plan)
        packs = await asyncio.to_thread(self.catalog.may_pack_memory, plan)
        plan = replace(plan, capture=replace(plan.capture, packs_memory=packs))
        self._require_no_rival(plan)
        term = await self.sharing.elect(plan) if can_elect else None
        # Nothing is awaited between this look and the capture's beginning.
        self._require_no_rival(plan)
        records.write(folder.plan, plan)
        return self._begin(folder, subject, Capture(plan, subject.vital_commands), term)

    async def on_demand(self, folder: Folder, subject: Subject, plan: Plan, name: str) -> Capture:
        """For a container that is running. Raises Refusal."""
        subject = await asyncio.to_thread(describe.injected, subject, folder)
        again = await asyncio.to_thread(describe.with_key, subject, plan, self.secret)
        if not plan.portable_key or again.workload != plan.workload:
            what = "a ConfigMap or Secret has changed" if plan.portable_key else "it got no key"
            raise Refusal(Reason.RESTARTED, f"{what} since the container started; use a new pod")
        self._require_no_rival(plan)
        assert again.capture
        order = replace(again.capture, warmup=None, packs_memory=self.settings.memory_loader)
        records.write(folder.demand, Demand(order, name))
        return self._begin(
            folder, subject, Capture(plan, subject.vital_commands, is_on_demand=True), None
        )

    def _begin(
        self, folder: Folder, subject: Subject, capture: Capture, term: Term | None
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

    def _require_clean_start(self, subject: Subject, container: Container) -> None:
        if container.ready is None:
            raise Refusal(Reason.NO_READY_SIGNAL, "nothing tells when the container is ready")
        if not container.attempt:
            return
        shares = subject.pod is not None and subject.pod.has_company
        if shares or any(volume.kind is Kind.EMPTY_DIR for volume in container.volumes):
            detail = "after a restart, the pod's emptyDir or its other containers may hold requests"
            raise Refusal(Reason.RESTARTED, detail)
        past = history.read(self.settings, str(container.pod))
        entries = past.entries if past and past.uid == container.pod.uid else ()
        if Event.NOT_CAPTURED in (
            e.outcome.event for e in entries if e.container == container.name
        ):
            # The gate itself may be why it restarted, and must not do that again.
            raise Refusal(Reason.RESTARTED, "its last run in this pod was not captured either")
