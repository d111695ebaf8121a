"""The specs of annotated pods, read while their sandboxes are being made."""

import asyncio
import logging
from collections import OrderedDict

import msgspec

from warmpod.api.annotations import Annotations
from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.clients.kube import Forbidden, Kube
from warmpod.cri_proxy.planning import namespace_bindings
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.lifecycle.plan import CapturePlan, Owner, Pod

log = logging.getLogger(__name__)

_MAX_KEPT = 256


class Pods:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        # The parts of a spec that warmpod reads cannot change.
        self._specs: OrderedDict[str, asyncio.Task[PodSpec | SnapshotError]] = OrderedDict()

    def prefetch(self, pod: Pod) -> asyncio.Task[PodSpec | SnapshotError]:
        if pod.uid not in self._specs:
            self._specs[pod.uid] = asyncio.create_task(self._read(pod))
            if len(self._specs) > _MAX_KEPT:
                self._specs.popitem(last=False)
        return self._specs[pod.uid]

    async def _read(self, pod: Pod) -> PodSpec | SnapshotError:
        spec = None
        try:
            spec = PodSpec(await self._kube.pod(pod))
            if spec.service_account:
                spec.owner = await self._kube.owner(pod, spec.service_account, spec.token_audiences)
        except SnapshotError as failure:
            self._specs.pop(pod.uid, None)
            if spec is None:
                return failure
            spec.owner = failure
        return spec

    async def await_spec(self, record: CreateRecord, seconds: float) -> bool:
        """For a pod that loses more by a cold start than by a wait. False if no answer came."""
        if record.is_static or not self._kube.is_configured:
            return True
        deadline = tasks.now() + seconds
        while True:
            spec = await asyncio.shield(self.prefetch(record.pod))
            owner = spec.owner if isinstance(spec, PodSpec) else spec
            # A node's right to read a new pod can come a moment after the pod.
            if isinstance(owner, Owner) or tasks.now() > deadline:
                return isinstance(owner, Owner | Forbidden)
            await asyncio.sleep(1)

    def owner(self, record: CreateRecord, spec: PodSpec | None) -> Owner:
        """Raises POD_UNKNOWN where a deleted namespace could not be told from its successor."""
        if spec:
            return spec.require_owner()
        if self._kube.is_configured and not record.is_static:
            raise SnapshotError(Reason.POD_UNKNOWN, "the API server did not say whose pod this is")
        return Owner()

    async def with_bindings(self, plan: CapturePlan, spec: PodSpec | None) -> CapturePlan:
        """Raises POD_UNKNOWN: without them, a snapshot could outlast its namespace or a Secret."""
        if spec is None:
            return plan
        noted = await self._kube.read(
            "the pod's cluster, namespace or Secrets",
            lambda: namespace_bindings.noted(self._kube.api.get, plan, spec),
        )
        return msgspec.structs.replace(plan, capture=noted)

    async def is_chosen(
        self, record: CreateRecord, request: Annotations
    ) -> tuple[bool, PodSpec | None]:
        """Whether the annotations mean this container, and the pod's spec if it can be had."""
        spec = await asyncio.shield(self.prefetch(record.pod))
        if isinstance(spec, PodSpec):
            if record.name not in spec.names:
                return False, spec
            return record.name in spec.chosen(request), spec
        if request.containers and record.name not in request.containers:
            return False, None
        if request.ready is None:
            raise spec
        log.info("%s: going by its annotations alone: %s", printable(str(record.pod)), spec.detail)
        return True, None
