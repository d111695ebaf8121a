"""Finds the snapshots that this node lacks, and fetches them for its pods."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from warmpod.annotations import PREFIX, Mode, Request
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.planning import choice, describe, node
from warmpod.cri_proxy.planning.pods import Pods
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.cri_proxy.stores import arrivals
from warmpod.cri_proxy.stores.arrivals import Pace
from warmpod.cri_proxy.stores.errands import Errand, Offer, Order, Verb
from warmpod.errors import Refusal, quoted
from warmpod.host import misfits
from warmpod.manifest import Manifest
from warmpod.plan import Plan, Pod
from warmpod.reasons import Outcome, Reason
from warmpod.remote import address
from warmpod.settings import Settings
from warmpod.snapshot import State
from warmpod.store import Store
from warmpod.travel import subjects
from warmpod.units import format_duration, format_size

log = logging.getLogger(__name__)

# Each is a process. Past these, a pod starts cold at once.
MAX_LOOKUPS = 16
MAX_FETCHES = 4
_POLL = 0.1
# For this long, a snapshot that was found to be damaged is not fetched again.
_GRUDGE = 600


@dataclass
class _Fetch:
    offer: Offer
    pace: Pace
    ended: "asyncio.Future[Refusal | None]"


# None if the store has nothing, or why its snapshot is of no use here.
_Found = _Fetch | Outcome | None
_Objection = Callable[[Offer], Outcome | None]


class Fetches:
    def __init__(self, settings: Settings, store: Store, pods: Pods) -> None:
        self._settings, self._store, self._pods = settings, store, pods
        self._lookups: tasks.Once[_Found] = tasks.Once()
        self._fetches: dict[str, _Fetch] = {}
        self._refused: dict[str, tuple[float, Refusal]] = {}

    def can_serve(self, request: Request) -> bool:
        is_reachable = self._settings.store_shared or address.is_image(request.source)
        return bool(is_reachable) and request.mode is not Mode.CAPTURE

    async def for_pod(self, pod: Pod, request: Request) -> None:
        """While its sandbox is made. The key is not known yet, so this is a guess."""
        spec = await asyncio.shield(self._pods.prefetch(pod))
        # Whatever is wrong is reported when the container starts.
        with suppress(Refusal):
            for name in spec.chosen(request) if isinstance(spec, PodSpec) else ():
                assert isinstance(spec, PodSpec)
                await self._guess(pod, name, spec, request)

    async def bring(self, request: Request, plan: Plan, until: float) -> int | Outcome | None:
        """The bytes that were moved, once the snapshot is here. Raises Refusal."""
        assert plan.host
        container, began = plan.container, time.monotonic()
        subject = None
        if not request.source:
            subject = subjects.latest(plan.portable_key, plan.owner.uid, plan.host)
        order = Order(Verb.FIND, subject, request.source, container.pod.namespace, container.name)
        found = await self._lookups.run(
            (order, plan.workload, plan.host, plan.owner),
            lambda: self._look_up(order, lambda o: choice.objection_to_offer(o, request, plan)),
        )
        if not isinstance(found, _Fetch):
            return found
        # A pod that names a snapshot wants that state, and not only a quick start.
        cold_start = math.inf if request.source else found.offer.manifest.cold_start_seconds
        while not (await asyncio.wait([found.ended], timeout=_POLL))[0]:
            now = time.monotonic()
            arrivals.require_worth_waiting(
                found.offer.id, found.pace, now, now - began, cold_start, until - began
            )
        if refusal := found.ended.result():
            raise Refusal(refusal.reason, refusal.detail)
        return found.pace.moved

    async def _guess(self, pod: Pod, name: str, spec: PodSpec, request: Request) -> None:
        owner = spec.require_owner()
        hint = describe.hint(pod, name, spec, request, await asyncio.to_thread(node.host, (), ""))
        if await asyncio.to_thread(self._has, pod, name, request, hint):
            return

        def objection(offer: Offer) -> Outcome | None:
            is_likely = choice.belongs(offer.manifest, owner) and self._suits_node(offer.manifest)
            return None if is_likely else choice.NOTHING

        subject = None if request.source else subjects.hinted(hint)
        order = Order(Verb.FIND, subject, request.source, pod.namespace, name)
        # A guess must leave room for the pods that are waiting.
        if len(self._lookups) < MAX_LOOKUPS // 2:
            await self._lookups.run(order, lambda: self._look_up(order, objection))

    def _has(self, pod: Pod, name: str, request: Request, hint: str) -> bool:
        ready = [s for s in self._store.recent(pod.namespace, name) if s.state is State.READY]
        found = choice.candidates(ready, request.source)
        return any(request.source or (s.manifest and s.manifest.hint == hint) for s in found)

    def _suits_node(self, manifest: Manifest) -> bool:
        gpus, driver = [], ""
        if manifest.host.gpu_models:
            inventory = describe.inventory(self._settings)
            by_model = {device.gpu.model: device.gpu for device in inventory.devices}
            gpus = [by_model[model] for model in manifest.host.gpu_models if model in by_model]
            driver = inventory.driver
        return not misfits(manifest.host, node.host(tuple(gpus), driver))

    async def _look_up(self, order: Order, objection: _Objection) -> _Found:
        self._require_allowed(order.source)
        if len(self._lookups) > MAX_LOOKUPS:
            detail = f"this node is already waiting for {MAX_LOOKUPS} answers from the store"
            raise Refusal(Reason.STORE_UNAVAILABLE, detail)
        with ExitStack() as stack:
            errand = stack.enter_context(Errand(self._settings))
            offer = (await errand.ask(order)).offer
            # Another namespace's snapshot is not even said to exist.
            wanted = order.namespace, order.container
            if offer is None or (offer.manifest.namespace, offer.manifest.container) != wanted:
                return None
            if miss := await asyncio.to_thread(objection, offer):
                return miss
            name = f"{offer.id} {order.source if address.is_image(order.source) else ''}"
            if name not in self._fetches:
                self._require_may_fetch(offer)
                pace = Pace(offer.size, time.monotonic(), self._settings.store_timeout)
                self._fetches[name] = _Fetch(offer, pace, asyncio.Future())
                stack.pop_all()
                tasks.spawn("a fetch", self._fetch(name, errand))
            return self._fetches[name]

    def _require_allowed(self, source: str) -> None:
        """Or a pod could have the node call any host, with the node's credentials."""
        if not address.is_image(source):
            return
        host, settings = address.image(source).address.place, self._settings
        allowed = {entry.removeprefix("http://") for entry in settings.store_registries}
        if host not in allowed and not settings.store_shared.startswith(f"oci://{host}/"):
            raise Refusal(
                Reason.NODE_NOT_SET_UP,
                f"{PREFIX}from names the registry {quoted(host)}; list it under store.registries"
                " in the node's config, or run `warmpod pull` there",
            )

    def _require_may_fetch(self, offer: Offer) -> None:
        now = time.monotonic()
        self._refused = {name: entry for name, entry in self._refused.items() if entry[0] > now}
        if entry := self._refused.get(offer.id):
            raise Refusal(entry[1].reason, entry[1].detail)
        if len(self._fetches) >= MAX_FETCHES:
            detail = (
                f"snapshot {offer.id} was not fetched, as {MAX_FETCHES} others are on their way"
            )
            raise Refusal(Reason.FETCH_TOO_SLOW, detail)

    async def _fetch(self, name: str, errand: Errand) -> None:
        fetch, began = self._fetches[name], time.monotonic()
        result: Refusal | None = Refusal(Reason.INTERNAL_ERROR, "the fetch broke off")
        try:
            with errand:
                await errand.run(
                    Order(Verb.FETCH), lambda n, _: fetch.pace.note(n, time.monotonic())
                )
            result = None
            if moved := fetch.pace.moved:
                took = format_duration(time.monotonic() - began)
                log.info("fetched snapshot %s: %s in %s", fetch.offer.id, format_size(moved), took)
        except Refusal as refusal:
            result = refusal
            log.warning("snapshot %s was not fetched: %s", fetch.offer.id, refusal.detail)
            if refusal.reason is Reason.SNAPSHOT_DAMAGED:
                self._refused[fetch.offer.id] = time.monotonic() + _GRUDGE, refusal
        finally:
            del self._fetches[name]
            fetch.ended.set_result(result)
