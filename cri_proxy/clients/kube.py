"""What the proxy asks of the Kubernetes API. It reads pods and posts on them, as the node."""

import asyncio
import base64
import datetime
import http
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import msgspec

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.kube.api import (
    MIRROR_OF,
    PATIENCE,
    STRATEGIC,
    TIMEOUT,
    Api,
    ApiError,
    Json,
    path_of,
    seconds_of,
)
from warmpod.lifecycle.plan import Owner, Pod

T = TypeVar("T")

_MAX_MESSAGE = 1024
_REFRESH_EVERY = 30
# cluster.yaml lets nodes ask for such tokens. Nothing accepts them.
_OWN_AUDIENCE = "warmpod"


class Forbidden(SnapshotError):
    """The API server has answered, so a longer wait would not help."""


class Kube:
    def __init__(self, settings: Settings) -> None:
        self.api = Api(settings)
        # Threads of their own, so that a hung API server holds up nothing else.
        self._readers = ThreadPoolExecutor(4, "pods")
        self._writer = ThreadPoolExecutor(1, "events")

    async def keep_credentials_fresh(self) -> None:
        while True:
            with suppress(ApiError):
                await asyncio.to_thread(self.api.refresh, 2 * _REFRESH_EVERY)
            await asyncio.sleep(_REFRESH_EVERY)

    @property
    def is_configured(self) -> bool:
        return self.api.kubeconfig is not None

    async def pod(self, pod: Pod) -> Json:
        """Raises POD_UNKNOWN."""
        found = await self.read("the pod's spec", lambda: self._get("pods", pod.name, pod))
        if not _is_same(found, pod):
            raise SnapshotError(Reason.POD_UNKNOWN, "the API server has another pod of that name")
        return found

    async def pod_if_present(self, pod: Pod) -> Json | None:
        """None if it has been deleted. A node may not read a pod that is no longer bound to it."""

        def read() -> Json | None:
            try:
                found = self._get("pods", pod.name, pod)
            except ApiError as error:
                if error.code not in (http.HTTPStatus.NOT_FOUND, http.HTTPStatus.FORBIDDEN):
                    raise
                return None
            return found if _is_same(found, pod) else None

        return await self.read("the pod", read)

    async def node(self) -> Json:
        return await self.read(
            "the node", lambda: self.api.get(path_of("nodes", name=self.api.node_name()))
        )

    async def owner(self, pod: Pod, account: str, audiences: list[str]) -> Owner:
        """A node may not read a namespace, and this tells two of one name apart as well.

        `audiences` are those of the tokens in the pod's volumes.
        """
        what = "the pod's service account"
        return await self.read(what, lambda: self._owner(pod, account, audiences))

    async def set_condition(self, pod: Pod, condition: Json) -> None:
        """Raises ApiError or POD_UNKNOWN."""
        metadata = (await self.pod(pod))["metadata"]
        path = f"{path_of('pods', pod.namespace, pod.name)}/status"
        timed = {**condition, "message": condition["message"][:_MAX_MESSAGE]}
        status = {"conditions": [timed | {"lastTransitionTime": now()}]}
        patch = {"metadata": {"uid": metadata["uid"]}, "status": status}
        await asyncio.to_thread(self.api.call, "PATCH", path, patch, STRATEGIC)

    async def read(self, what: str, read: Callable[[], T]) -> T:
        """Raises POD_UNKNOWN."""
        reading = asyncio.get_running_loop().run_in_executor(self._readers, read)
        began = time.monotonic()
        try:
            while not (await asyncio.wait([reading], timeout=TIMEOUT + 1))[0]:
                # A server that asks for patience is not hung.
                if not time.monotonic() - TIMEOUT < self.api.busy_until < began + PATIENCE:
                    raise asyncio.TimeoutError
            return reading.result()
        except (ApiError, asyncio.TimeoutError, LookupError, ValueError) as error:
            cause = printable(str(error) or type(error).__name__, 200)
            is_refused = isinstance(error, ApiError) and error.code == http.HTTPStatus.FORBIDDEN
            kind = Forbidden if is_refused else SnapshotError
            raise kind(Reason.POD_UNKNOWN, f"{what} cannot be read: {cause}") from None
        finally:
            reading.cancel()

    async def post(self, pod: Pod, container: str, outcome: Outcome, time_ns: int) -> None:
        if not self.is_configured:
            return
        subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
        subject |= {"fieldPath": f"spec.containers{{{container}}}"} if container else {}
        about = outcome.event.value, outcome.message(), outcome.is_warning, time_ns
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._writer, post_event, self.api, subject, *about)

    def _get(self, kind: str, name: str, pod: Pod) -> Json:
        return self.api.call("GET", path_of(kind, pod.namespace, name))

    def _owner(self, pod: Pod, account: str, audiences: list[str]) -> Owner:
        try:
            metadata = self._get("serviceaccounts", account, pod)["metadata"]
        except ApiError as error:
            if error.code != http.HTTPStatus.FORBIDDEN:
                raise
            return Owner(self.uid_in_token(pod, account, audiences))
        return Owner(metadata["uid"], seconds_of(metadata["creationTimestamp"]))

    def uid_in_token(self, pod: Pod, account: str, audiences: list[str]) -> str:
        """Before Kubernetes 1.34 a node may not read the account, but may ask for its token.

        From 1.33 on, that must be for an audience that the pod names, or that RBAC allows.
        """
        audience = audiences[0] if audiences else _OWN_AUDIENCE
        bound = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
        # An empty audience is the API server's own.
        spec = {
            "audiences": [audience] if audience else [],
            "boundObjectRef": bound,
            "expirationSeconds": 600,
        }
        request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec}
        path = f"{path_of('serviceaccounts', pod.namespace, account)}/token"
        token = self.api.call("POST", path, request)["status"]["token"]
        claims = msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return str(claims["kubernetes.io"]["serviceaccount"]["uid"])


def _is_same(found: Json, pod: Pod) -> bool:
    """A static pod's mirror has a uid of its own."""
    metadata = found["metadata"]
    mirrored = metadata.get("annotations", {}).get(MIRROR_OF)
    return pod.uid in (metadata["uid"], mirrored)


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def post_event(
    api: Api, subject: Json, reason: str, message: str, is_warning: bool, time_ns: int
) -> None:
    """The time is part of the event's name, so posting it again does nothing."""
    namespace = subject.get("namespace", "default")
    event = {
        "metadata": {"name": f"{subject['name'][:230].rstrip('.-')}.{time_ns:x}"},
        "involvedObject": {"apiVersion": "v1", **subject},
        "type": "Warning" if is_warning else "Normal",
        "reason": reason,
        "message": message[:_MAX_MESSAGE],
        "source": {"component": "warmpod", "host": os.uname().nodename},
        "firstTimestamp": now(),
        "lastTimestamp": now(),
        "count": 1,
    }
    try:
        api.call("POST", path_of("events", namespace), event)
    except ApiError as error:
        if error.code != http.HTTPStatus.CONFLICT:
            raise
