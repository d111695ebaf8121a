"""Finds the snapshots that this node lacks, and fetches them for its pods."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from warmpod.api import address
from warmpod.api.annotations import PREFIX, Annotations, Mode
from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration, format_size
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning import choice, describe, node
from warmpod.cri_proxy.planning.pods import Pods
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.lifecycle.plan import KeyedPlan, Pod
from warmpod.snapshot.host import misfits
from warmpod.snapshot.manifest import Manifest
from warmpod.store.local import Store
from warmpod.transfer import progress, refs
from warmpod.transfer.client import Operation, RemoteSnapshot, TransferClient, TransferRequest
from warmpod.transfer.progress import Throughput

log = logging.getLogger(__name__)

# Each is a process. Past these, a pod starts cold at once.
MAX_LOOKUPS = 16
MAX_FETCHES = 4
_POLL = 0.1
# For this long, a snapshot that was found to be damaged is not fetched again.
_REFUSAL_LIFE = 600


@dataclass
class _Fetch:
    offer: RemoteSnapshot
    throughput: Throughput
    ended: "asyncio.Future[SnapshotError | None]"


# None if the store has nothing, or why its snapshot is of no use here.
_Found = _Fetch | Outcome | None
_Objection = Callable[[RemoteSnapshot], Outcome | None]


class Pulls:
    def __init__(self, settings: Settings, store: Store, pods: Pods) -> None:
        self._settings, self._store, self._pods = settings, store, pods
        self._lookups: tasks.Once[_Found] = tasks.Once()
        self._fetches: dict[str, _Fetch] = {}
        self._refused: dict[str, tuple[float, SnapshotError]] = {}

    def can_serve(self, request: Annotations) -> bool:
        is_reachable = self._settings.store.shared or address.is_image(request.source)
        return bool(is_reachable) and request.mode is not Mode.CAPTURE

    async def for_pod(self, pod: Pod, request: Annotations) -> None:
        """While its sandbox is made. The key is not known yet, so this is a guess."""
        spec = await asyncio.shield(self._pods.prefetch(pod))
        # Whatever is wrong is reported when the container starts.
        with suppress(SnapshotError):
            for name in spec.chosen(request) if isinstance(spec, PodSpec) else ():
                assert isinstance(spec, PodSpec)
                await self._guess(pod, name, spec, request)

    async def bring(
        self, request: Annotations, plan: KeyedPlan, until: float
    ) -> int | Outcome | None:
        """The bytes that were moved, once the snapshot is here. Raises SnapshotError."""
        container, known, began = plan.container, plan.fingerprint, time.monotonic()
        ref = second = None
        if not request.source:
            about = known.portable_key, known.owner.uid, known.host
            ref, second = refs.latest(*about), refs.similar(*about)
        names = container.pod.namespace, container.name
        order = TransferRequest(Operation.FIND, ref, request.source, *names, second_ref=second)
        found = await self._lookups.run(
            (order, known.workload, known.host, known.owner, container.controller),
            lambda: self._look_up(order, lambda o: choice.objection_to_offer(o, request, plan)),
        )
        if not isinstance(found, _Fetch):
            return found
        # A pod that names a snapshot wants that state, and not only a quick start.
        cold_start = math.inf if request.source else found.offer.manifest.cold_start_seconds
        while not (await asyncio.wait([found.ended], timeout=_POLL))[0]:
            now = time.monotonic()
            progress.require_worth_waiting(
                found.offer.id, found.throughput, now, now - began, cold_start, until - began
            )
        if failure := found.ended.result():
            raise SnapshotError(failure.reason, failure.detail)
        return found.throughput.moved

    async def _guess(self, pod: Pod, name: str, spec: PodSpec, request: Annotations) -> None:
        owner = spec.require_owner()
        hint = describe.hint(pod, name, spec, request, await asyncio.to_thread(node.host, (), ""))
        here = await asyncio.to_thread(self._store.recent, pod.namespace, name)
        if choice.likely(here, request, hint):
            return

        def objection(offer: RemoteSnapshot) -> Outcome | None:
            is_likely = choice.belongs(offer.manifest, owner) and self._suits_node(offer.manifest)
            return None if is_likely else choice.NOTHING

        ref = None if request.source else refs.hinted(hint)
        order = TransferRequest(Operation.FIND, ref, request.source, pod.namespace, name)
        # A guess must leave room for the pods that are waiting.
        if len(self._lookups) < MAX_LOOKUPS // 2:
            await self._lookups.run(order, lambda: self._look_up(order, objection))

    def _suits_node(self, manifest: Manifest) -> bool:
        gpus, driver = [], ""
        if manifest.host.gpu_models:
            inventory = describe.inventory(self._settings)
            by_model = {device.gpu.model: device.gpu for device in inventory.devices}
            gpus = [by_model[model] for model in manifest.host.gpu_models if model in by_model]
            driver = inventory.driver
        return not misfits(manifest.host, node.host(tuple(gpus), driver))

    async def _look_up(self, order: TransferRequest, objection: _Objection) -> _Found:
        self._require_allowed(order.source)
        if len(self._lookups) > MAX_LOOKUPS:
            detail = f"this node is already waiting for {MAX_LOOKUPS} answers from the store"
            raise SnapshotError(Reason.STORE_UNAVAILABLE, detail)
        with ExitStack() as stack:
            client = stack.enter_context(TransferClient(self._settings))
            offer = (await client.ask(order)).offer
            # Another namespace's snapshot is not even said to exist.
            wanted = order.namespace, order.container
            if offer is None or (offer.manifest.namespace, offer.manifest.container) != wanted:
                return None
            if miss := await asyncio.to_thread(objection, offer):
                return miss
            name = f"{offer.id} {order.source if address.is_image(order.source) else ''}"
            if name not in self._fetches:
                self._require_may_fetch(offer)
                throughput = Throughput(offer.size, time.monotonic(), self._settings.store.timeout)
                self._fetches[name] = _Fetch(offer, throughput, asyncio.Future())
                stack.pop_all()
                tasks.spawn("a fetch", self._fetch(name, client))
            return self._fetches[name]

    def _require_allowed(self, source: str) -> None:
        """Or a pod could have the node call any host, with the node's credentials."""
        if not address.is_image(source):
            return
        host, settings = address.image(source).address.place, self._settings
        allowed = {entry.removeprefix("http://") for entry in settings.store.registries}
        if host not in allowed and not settings.store.shared.startswith(f"oci://{host}/"):
            raise SnapshotError(
                Reason.NODE_NOT_SET_UP,
                f"{PREFIX}from names the registry {quoted(host)}; list it under store.registries"
                " in the node's config, or run `warmpod pull` there",
            )

    def _require_may_fetch(self, offer: RemoteSnapshot) -> None:
        now = time.monotonic()
        self._refused = {name: entry for name, entry in self._refused.items() if entry[0] > now}
        if entry := self._refused.get(offer.id):
            raise SnapshotError(entry[1].reason, entry[1].detail)
        if len(self._fetches) >= MAX_FETCHES:
            detail = (
                f"snapshot {offer.id} was not fetched, as {MAX_FETCHES} others are on their way"
            )
            raise SnapshotError(Reason.FETCH_TOO_SLOW, detail)

    async def _fetch(self, name: str, client: TransferClient) -> None:
        fetch, began = self._fetches[name], time.monotonic()
        result: SnapshotError | None = SnapshotError(Reason.INTERNAL_ERROR, "the fetch broke off")
        try:
            with client:
                await client.run(
                    TransferRequest(Operation.FETCH),
                    lambda n, _: fetch.throughput.note(n, time.monotonic()),
                )
            result = None
            if moved := fetch.throughput.moved:
                took = format_duration(time.monotonic() - began)
                log.info("fetched snapshot %s: %s in %s", fetch.offer.id, format_size(moved), took)
        except SnapshotError as failure:
            result = failure
            log.warning("snapshot %s was not fetched: %s", fetch.offer.id, failure.detail)
            if failure.reason is Reason.SNAPSHOT_DAMAGED:
                self._refused[fetch.offer.id] = time.monotonic() + _REFUSAL_LIFE, failure
        finally:
            del self._fetches[name]
            fetch.ended.set_result(result)
