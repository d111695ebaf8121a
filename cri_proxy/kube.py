"""The one adapter for the Kubernetes API. It reads pods and posts events, as the node."""

import asyncio
import datetime
import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from warmpod.errors import Refusal, printable
from warmpod.plan import Pod
from warmpod.reasons import Outcome, Reason
from warmpod.settings import Settings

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


class Kube:
    def __init__(self, settings: Settings) -> None:
        self._configured = settings.kubernetes_kubeconfig
        # Threads of their own, so that a hung API server holds up nothing else.
        self._readers = ThreadPoolExecutor(4, "pods")
        self._writer = ThreadPoolExecutor(1, "events")
        self._lock = threading.Lock()
        self._connection: tuple[Any, float] | None = None

    def warm_up(self) -> None:
        self._readers.submit(self._client)

    async def pod(self, pod: Pod) -> dict[str, Any]:
        """Raises POD_UNKNOWN."""
        reading = asyncio.get_running_loop().run_in_executor(self._readers, self._get, pod)
        try:
            found = await asyncio.wait_for(reading, TIMEOUT + 1)
        except Exception as error:  # noqa: BLE001 - the library's errors are many, and mean the same
            self._connection = None
            cause = printable(str(error) or type(error).__name__, 200)
            raise Refusal(Reason.POD_UNKNOWN, f"the pod's spec cannot be read: {cause}") from None
        metadata = found["metadata"]
        mirrors = metadata.get("annotations", {}).get("kubernetes.io/config.mirror")
        if pod.uid not in (metadata["uid"], mirrors):
            raise Refusal(Reason.POD_UNKNOWN, "the API server has another pod of that name")
        return found

    async def post(self, pod: Pod, container: str, outcome: Outcome) -> None:
        if self._kubeconfig() is None:
            return
        now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        subject = {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name}
        subject |= {"uid": pod.uid} | (
            {"fieldPath": f"spec.containers{{{container}}}"} if container else {}
        )
        event = {
            "metadata": {
                "name": f"{pod.name[:230].rstrip('.-')}.{time.time_ns():x}",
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
                _resource("Pod"), _resource("Event")
                client = lightkube.Client(config, timeout=TIMEOUT, trust_env=False)
                connection = self._connection = client, time.monotonic() + _CLIENT_LIFE
            return connection[0]

    def _get(self, pod: Pod) -> dict[str, Any]:
        return dict(self._client().get(_resource("Pod"), pod.name, namespace=pod.namespace))

    def _create(self, event: dict[str, Any]) -> None:
        self._client().create(_resource("Event").from_dict(event))


@functools.cache
def _resource(kind: str) -> Any:
    """Plain dictionaries: the library's typed models cost memory, and drop fields that are new."""
    from lightkube.generic_resource import create_namespaced_resource

    return create_namespaced_resource("", "v1", kind, f"{kind.lower()}s")
