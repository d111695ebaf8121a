"""Finds the snapshots that this node lacks, and fetches them for its pods."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from warmpod.api import address
from warmpod.api.annotations import PREFIX, Annotations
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
from warmpod.transfer.client import (
    Moved,
    Operation,
    RemoteSnapshot,
    TransferClient,
    TransferRequest,
    Usable,
)
from warmpod.transfer.progress import Throughput

log = logging.getLogger(__name__)

# Each is a process. Past these, a pod starts cold at once.
MAX_LOOKUPS = 16
MAX_FETCHES = 4
_POLL = 0.1
# For this long, a snapshot that was found to be damaged is not fetched again.
_REFUSAL_LIFE = 600


@dataclass
class _RunningFetch:
    offer: RemoteSnapshot
    # The warmpod.io/from that led to it, if any.
    source: str
    throughput: Throughput
    ended: "asyncio.Future[SnapshotError | None]"
    usable: Usable | None = None

    def note(self, message: Moved | Usable) -> None:
        if isinstance(message, Usable):
            self.usable = message
        else:
            self.throughput.note(message.done, time.monotonic())


class Pulled(NamedTuple):
    # The bytes that the fetch moves.
    size: int = 0
    # While it goes on: where the snapshot will be, and where it is.
    path: str = ""
    staged: str = ""
    seconds_left: float = 0
    # When a cold start would have been quicker.
    until: float | None = None


# None if the store has nothing, or why its snapshot is of no use here.
_Found = _RunningFetch | Outcome | None
_Objection = Callable[[RemoteSnapshot], Outcome | None]


class Pulls:
    def __init__(self, settings: Settings, store: Store, pods: Pods) -> None:
        self._settings, self._store, self._pods = settings, store, pods
        self._lookups: tasks.Once[_Found] = tasks.Once()
        self._fetches: dict[str, _RunningFetch] = {}
        self._refused: dict[str, tuple[float, SnapshotError]] = {}

    def can_serve(self, request: Annotations) -> bool:
        is_reachable = self._settings.store.shared or address.is_image(request.source)
        return bool(is_reachable) and request.may_restore

    async def for_pod(self, pod: Pod, request: Annotations) -> None:
        """While its sandbox is made. The key is not known yet, so this is a guess."""
        spec = await asyncio.shield(self._pods.prefetch(pod))
        # Whatever is wrong is reported when the container starts.
        with suppress(SnapshotError):
            for name in spec.chosen(request) if isinstance(spec, PodSpec) else ():
                assert isinstance(spec, PodSpec)
                await self._guess(pod, name, spec, request)

    async def bring(
        self, request: Annotations, plan: KeyedPlan, until: float, may_detach: bool
    ) -> Pulled | Outcome | None:
        """Returns once it is time to begin the restore. Raises SnapshotError."""
        container, known, began = plan.container, plan.fingerprint, time.monotonic()
        ref = second = None
        if not request.source:
            about = known.portable_key, known.owner.uid, known.host
            ref, second = refs.latest(*about), refs.similar(*about)
        names = container.pod.namespace, container.name
        order = TransferRequest(Operation.FIND, ref, request.source, *names, second_ref=second)
        asker = container.controller, container.revision, request.max_age
        found = await self._lookups.run(
            (order, known.workload, known.host, known.owner, *asker),
            lambda: self._look_up(order, lambda o: choice.objection_to_offer(o, request, plan)),
        )
        if not isinstance(found, _RunningFetch):
            return found
        # A pod that names a snapshot wants that state, and not only a quick start.
        cold_start = math.inf if request.source else found.offer.manifest.cold_start_seconds
        load, pace = choice.restore_time(found.offer.manifest), found.throughput
        while not (await asyncio.wait([found.ended], timeout=_POLL))[0]:
            now, is_usable = time.monotonic(), bool(found.usable)
            # A detached restore is not bound by the kubelet's call.
            most = math.inf if may_detach and (is_usable or now < until) else until - began
            progress.require_worth_waiting(found.offer.id, pace, now, now - began, cold_start, most)
            left = pace.seconds_left(now)
            # Begun now, the restore ends with the fetch. Any sooner, and it would only hold memory
            # and risk a restart for longer.
            if found.usable and ((left is not None and left <= load) or now >= until):
                give_up = None if request.source else began + cold_start + load
                place = found.usable.path, found.usable.staged
                return Pulled(pace.in_all, *place, seconds_left=left or 0, until=give_up)
        if failure := found.ended.result():
            raise SnapshotError(failure.reason, failure.detail)
        return Pulled(pace.moved)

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
            try:
                offer = (await client.ask(order)).offer
            except SnapshotError as failure:
                # On a slow link, a fetch can crowd out the lookups of the pods that want it.
                is_silent = failure.reason is Reason.STORE_UNAVAILABLE
                if is_silent and (fetch := await self._under_way(order, objection)):
                    return fetch
                raise
            if offer is None or not _may_see(order, offer):
                return None
            if miss := await asyncio.to_thread(objection, offer):
                return miss
            name = f"{offer.id} {order.source if address.is_image(order.source) else ''}"
            if name not in self._fetches:
                self._require_may_fetch(offer)
                throughput = Throughput(offer.size, time.monotonic(), self._settings.store.timeout)
                self._fetches[name] = _RunningFetch(
                    offer, order.source, throughput, asyncio.Future()
                )
                stack.pop_all()
                tasks.spawn("a fetch", self._fetch(name, client))
            return self._fetches[name]

    async def _under_way(
        self, order: TransferRequest, objection: _Objection
    ) -> _RunningFetch | None:
        for fetch in list(self._fetches.values()):
            is_wanted = fetch.source == order.source and _may_see(order, fetch.offer)
            if is_wanted and not await asyncio.to_thread(objection, fetch.offer):
                return fetch
        return None

    def _require_allowed(self, source: str) -> None:
        if not address.is_image(source):
            return
        image, store = address.image(source), self._settings.store
        if not address.is_allowed(image, store.registries, store.shared):
            host = image.address.place
            raise SnapshotError(
                Reason.NODE_NOT_SET_UP,
                f"{PREFIX}from names the registry {quoted(host)}; list it under store.registries"
                " in the node's config",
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
                await client.run(TransferRequest(Operation.FETCH), fetch.note)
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


def _may_see(order: TransferRequest, offer: RemoteSnapshot) -> bool:
    """Another namespace's snapshot is not even said to exist."""
    return (offer.manifest.namespace, offer.manifest.container) == (
        order.namespace,
        order.container,
    )
