"""The one adapter for the Kubernetes API. It reads pods and posts events, as the node."""

import asyncio
import base64
import datetime
import functools
import http
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.lifecycle.plan import Owner, Pod

T = TypeVar("T")

KUBECONFIGS = (
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
)
TIMEOUT = 3
# The kubelet renews its certificate.
_CLIENT_LIFE = 600
_MAX_MESSAGE = 1024
_FORBIDDEN, _NOT_FOUND = 403, 404


class Kube:
    def __init__(self, settings: Settings) -> None:
        self._configured = settings.kubernetes.kubeconfig
        # Threads of their own, so that a hung API server holds up nothing else.
        self._readers = ThreadPoolExecutor(4, "pods")
        self._writer = ThreadPoolExecutor(1, "events")
        self._lock = threading.Lock()
        self._connection: tuple[Any, float] | None = None

    def warm_up(self) -> None:
        self._readers.submit(self._client)

    @property
    def is_configured(self) -> bool:
        return self._kubeconfig() is not None

    async def pod(self, pod: Pod) -> dict[str, Any]:
        """Raises POD_UNKNOWN."""
        found = await self._read("the pod's spec", lambda: self._get("Pod", pod.name, pod))
        metadata = found["metadata"]
        mirrors = metadata.get("annotations", {}).get("kubernetes.io/config.mirror")
        if pod.uid not in (metadata["uid"], mirrors):
            raise SnapshotError(Reason.POD_UNKNOWN, "the API server has another pod of that name")
        return found

    async def owner(self, pod: Pod, account: str) -> Owner:
        """A node may not read a namespace, and this tells two of one name apart as well."""
        return await self._read("the pod's service account", lambda: self._owner(pod, account))

    async def kubelet_version(self, node: str) -> str:
        def read() -> str:
            status = self._client().get(_resource("Node"), node)["status"]
            return str(status["nodeInfo"]["kubeletVersion"])

        return await self._read("the node's status", read)

    async def _read(self, what: str, read: Callable[[], T]) -> T:
        reading = asyncio.get_running_loop().run_in_executor(self._readers, read)
        try:
            return await asyncio.wait_for(reading, TIMEOUT + 1)
        except Exception as error:  # noqa: BLE001 - the library's errors are many, and mean the same
            # After these two answers the connection and the credentials are known to be good.
            if getattr(getattr(error, "status", None), "code", 0) not in (_FORBIDDEN, _NOT_FOUND):
                self._connection = None
            cause = printable(str(error) or type(error).__name__, 200)
            raise SnapshotError(Reason.POD_UNKNOWN, f"{what} cannot be read: {cause}") from None

    async def post(self, pod: Pod, container: str, outcome: Outcome, time_ns: int) -> None:
        """The time is part of the event's name, so posting it again does nothing."""
        if not self.is_configured:
            return
        now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        subject = {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name}
        subject |= {"uid": pod.uid} | (
            {"fieldPath": f"spec.containers{{{container}}}"} if container else {}
        )
        event = {
            "metadata": {
                "name": f"{pod.name[:230].rstrip('.-')}.{time_ns:x}",
                "namespace": pod.namespace,
            },
            "involvedObject": subject,
            "type": "Warning" if outcome.is_warning else "Normal",
            "reason": outcome.event.value,
            "message": outcome.message()[:_MAX_MESSAGE],
            "source": {"component": "warmpod", "host": os.uname().nodename},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await asyncio.get_running_loop().run_in_executor(self._writer, self._create, event)

    def _kubeconfig(self) -> str | None:
        if self._configured is None:
            return next(filter(os.path.exists, KUBECONFIGS), None)
        return self._configured or None

    def _client(self) -> Any:
        with self._lock:
            connection = self._connection
            if connection is None or time.monotonic() > connection[1]:
                if (path := self._kubeconfig()) is None:
                    raise FileNotFoundError("warmpod has no kubeconfig")
                # Imported here, so that a restarted proxy is forwarding before this is loaded.
                import lightkube

                config = lightkube.KubeConfig.from_file(path)
                # Under the lock, because the library refuses to make one twice.
                for kind in ("Pod", "Event", "ServiceAccount", "Node"):
                    _resource(kind)
                client = lightkube.Client(config, timeout=TIMEOUT, trust_env=False)
                connection = self._connection = client, time.monotonic() + _CLIENT_LIFE
            return connection[0]

    def _get(self, kind: str, name: str, pod: Pod) -> dict[str, Any]:
        return dict(self._client().get(_resource(kind), name, namespace=pod.namespace))

    def _owner(self, pod: Pod, account: str) -> Owner:
        import lightkube

        try:
            metadata = self._get("ServiceAccount", account, pod)["metadata"]
        except lightkube.ApiError as error:
            if error.status.code != _FORBIDDEN:
                raise
            return Owner(self._uid_in_token(pod, account))
        created = datetime.datetime.fromisoformat(
            metadata["creationTimestamp"].replace("Z", "+00:00")
        )
        return Owner(metadata["uid"], created.timestamp())

    def _uid_in_token(self, pod: Pod, account: str) -> str:
        """Before Kubernetes 1.34 a node may not read the account, but may ask for its token."""
        from lightkube.models.authentication_v1 import BoundObjectReference, TokenRequestSpec
        from lightkube.models.meta_v1 import ObjectMeta
        from lightkube.resources.core_v1 import ServiceAccountToken

        bound = BoundObjectReference(apiVersion="v1", kind="Pod", name=pod.name, uid=pod.uid)
        spec = TokenRequestSpec(audiences=[], boundObjectRef=bound, expirationSeconds=600)
        request = ServiceAccountToken(spec=spec, metadata=ObjectMeta(namespace=pod.namespace))
        token = self._client().create(request, account, namespace=pod.namespace).status.token
        claims = msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return str(claims["kubernetes.io"]["serviceaccount"]["uid"])

    def _create(self, event: dict[str, Any]) -> None:
        import lightkube

        try:
            self._client().create(_resource("Event").from_dict(event))
        except lightkube.ApiError as error:
            if error.status.code != http.HTTPStatus.CONFLICT:
                raise


@functools.cache
def _resource(kind: str) -> Any:
    """Plain dictionaries: the library's typed models cost memory, and drop fields that are new."""
    from lightkube.generic_resource import create_global_resource, create_namespaced_resource

    create = create_global_resource if kind == "Node" else create_namespaced_resource
    return create("", "v1", kind, f"{kind.lower()}s")
