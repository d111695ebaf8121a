"""The specs of annotated pods, read while their sandboxes are being made."""

import asyncio
import logging
from collections import OrderedDict

from warmpod.annotations import Request
from warmpod.cri_proxy.kube import Kube
from warmpod.cri_proxy.planning.origin import Origin
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.errors import Refusal, printable
from warmpod.plan import Owner, Pod
from warmpod.reasons import Reason

log = logging.getLogger(__name__)

_MAX_KEPT = 256


class Pods:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        # The parts of a spec that warmpod reads cannot change.
        self._specs: OrderedDict[str, asyncio.Task[PodSpec | Refusal]] = OrderedDict()

    def prefetch(self, pod: Pod) -> asyncio.Task[PodSpec | Refusal]:
        if pod.uid not in self._specs:
            self._specs[pod.uid] = asyncio.create_task(self._read(pod))
            if len(self._specs) > _MAX_KEPT:
                self._specs.popitem(last=False)
        return self._specs[pod.uid]

    async def _read(self, pod: Pod) -> PodSpec | Refusal:
        spec = None
        try:
            spec = PodSpec(await self._kube.pod(pod))
            if spec.service_account:
                spec.owner = await self._kube.owner(pod, spec.service_account)
        except Refusal as refusal:
            self._specs.pop(pod.uid, None)
            if spec is None:
                return refusal
            spec.owner = refusal
        return spec

    def owner(self, origin: Origin, spec: PodSpec | None) -> Owner:
        """Raises POD_UNKNOWN where a deleted namespace could not be told from its successor."""
        if spec:
            return spec.require_owner()
        if self._kube.is_configured and not origin.is_static:
            raise Refusal(Reason.POD_UNKNOWN, "the API server did not say whose pod this is")
        return Owner()

    async def is_chosen(self, origin: Origin, request: Request) -> tuple[bool, PodSpec | None]:
        """Whether the annotations mean this container, and the pod's spec if it can be had."""
        spec = await asyncio.shield(self.prefetch(origin.pod))
        if isinstance(spec, PodSpec):
            if origin.name not in spec.names:
                return False, spec
            return origin.name in spec.chosen(request), spec
        if request.containers and origin.name not in request.containers:
            return False, None
        if request.ready is None:
            raise spec
        log.info("%s: going by its annotations alone: %s", printable(str(origin.pod)), spec.detail)
        return True, None
