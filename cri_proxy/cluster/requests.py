"""Carries out the SnapshotRequests for this node, each in a process of its own."""

import asyncio
import logging
import threading
import time
from contextlib import suppress
from http import HTTPStatus

import msgspec
import tenacity

from warmpod.api.errors import printable
from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.cluster.reports import Publisher
from warmpod.cri_proxy.forward import failing_open
from warmpod.kube import objects
from warmpod.kube.api import MERGE, Api, ApiError, Json, seconds_of
from warmpod.kube.objects import DONE, REQUESTS, RUNNING, Request, Status
from warmpod.lifecycle import child

log = logging.getLogger(__name__)

# In all, and for one namespace, so that no namespace can crowd the others out.
_AT_ONCE, _MAX_WAITING = 4, 8
# Seconds: after which a request that no node has taken is void, and that one may run.
_STALE, _LIMIT = 120, 7200
_LONGEST_PAUSE = 30
# The work is done, and its result is nowhere else. A request that is gone needs none.
_RETRYING = tenacity.AsyncRetrying(
    retry=tenacity.retry_if_exception(
        lambda error: isinstance(error, ApiError) and error.code != HTTPStatus.NOT_FOUND
    ),
    wait=tenacity.wait_exponential(0.2, _LONGEST_PAUSE),
    stop=tenacity.stop_after_delay(600),
    reraise=True,
)


class Requests:
    def __init__(self, settings: Settings, api: Api, publisher: Publisher) -> None:
        self._settings, self._api, self._publisher = settings, api, publisher
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._open: dict[str, set[str]] = {}

    def begin(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, args=(loop,), daemon=True).start()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        pauses = tasks.backoff(1, _LONGEST_PAUSE)
        while True:
            # First, so that a restarted proxy forwards calls before it loads the API's client.
            time.sleep(next(pauses))
            with failing_open("watching for requests"), suppress(ApiError):
                label = f"{objects.NODE_LABEL}={objects.label_of(self._api.node_name())}"
                for item in self._api.watch(f"{objects.path(REQUESTS)}?labelSelector={label}"):
                    loop.call_soon_threadsafe(self._seen, item)
                pauses = tasks.backoff(1, _LONGEST_PAUSE)

    def _seen(self, item: Json) -> None:
        namespace, name = item["metadata"]["namespace"], item["metadata"]["name"]
        taken = self._open.get(namespace, set())
        is_done = item.get("status", {}).get("phase") == DONE
        is_ours = item["spec"]["node"] == self._api.node_name()
        if is_ours and not is_done and name not in taken and len(taken) < 2 * _MAX_WAITING:
            self._open[namespace] = taken | {name}
            task = tasks.spawn("carrying out a request", self._serve(item, len(taken)))
            task.add_done_callback(lambda _: self._close(namespace, name))

    def _close(self, namespace: str, name: str) -> None:
        if left := self._open.pop(namespace) - {name}:
            self._open[namespace] = left

    async def _serve(self, item: Json, ahead: int) -> None:
        # The first write fails if the request has changed since, so none is carried out twice.
        with suppress(ApiError):
            if refusal := self._refusal(item, ahead):
                await self._answer(item, Status(DONE, error=refusal))
                return
            request = msgspec.convert(item, Request)
            taken = await self._answer(item, Status(RUNNING))
            async with self._turns:
                status = await self._run(request)
            with suppress(ApiError):
                await self._publisher.publish()
            subject = f"{request.metadata.namespace}/{request.metadata.name}"
            log.info("request %s: %s: %s", subject, request.spec.action.value, status.error or "ok")
            del taken["metadata"]["resourceVersion"]
            await _RETRYING.copy()(self._answer, taken, status)

    def _refusal(self, item: Json, ahead: int) -> str:
        try:
            request = msgspec.convert(item, Request)
        except ValueError as error:
            return f"This node's release does not understand the request: {printable(str(error))}."
        if request.status.phase:
            return "warmpod was restarted on the node meanwhile. Try again."
        if time.time() - seconds_of(request.metadata.creation_timestamp) > _STALE:
            return f"The request is over {_STALE} s old, or the node's clock is wrong."
        if ahead >= _MAX_WAITING:
            return f"The node has {_MAX_WAITING} open requests of this namespace. Try again later."
        return ""

    async def _run(self, request: Request) -> Status:
        worker: child.Child[Status] = await child.spawn(Status, "warmpod.cli.requested")
        try:
            worker.send((self._settings, request))
            return await worker.receive(_LIMIT)
        except (ConnectionError, asyncio.TimeoutError):
            return Status(DONE, error="Its worker died or hung. The node's log has the cause.")
        finally:
            worker.kill()

    async def _answer(self, item: Json, status: Status) -> Json:
        metadata = item["metadata"]
        path = objects.path(REQUESTS, metadata["namespace"], metadata["name"])
        same = {key: metadata[key] for key in ("uid", "resourceVersion") if key in metadata}
        body = {"metadata": same, "status": status}
        return await asyncio.to_thread(self._api.call, "PATCH", f"{path}/status", body, MERGE)
