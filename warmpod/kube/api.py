"""Requests to the API server. They block, and any thread may make them."""

import datetime
import http
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec

from warmpod.api.settings import Settings
from warmpod.linux import command_line

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

    from warmpod.kube.kubeconfig import Connection

Json = dict[str, Any]

# On the API server's copy of a static pod. It has the uid that the kubelet uses.
MIRROR_OF = "kubernetes.io/config.mirror"

KUBECONFIGS = (
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
)
TIMEOUT = 3
# Seconds for which a request is repeated while the server answers that it has too many.
PATIENCE = 20
MERGE, STRATEGIC = "application/merge-patch+json", "application/strategic-merge-patch+json"
APPLY = "application/apply-patch+yaml"
# At boot, the kubelet can start a pod a second after it has shown which kubeconfig it has.
_SEARCH_EVERY = 0.5
# The server ends a watch after this many seconds, so a longer silence means a dead connection.
_WATCH = 120


class ApiError(OSError):
    """`code` is the HTTP status, or 0 if no answer came."""

    def __init__(self, text: str, code: int = 0, retry_after: int = 1) -> None:
        super().__init__(text)
        self.code, self.retry_after = code, retry_after


def path_of(kind: str, namespace: str = "", name: str = "", group: str = "api/v1") -> str:
    place = f"/namespaces/{quote(namespace, '')}" if namespace else ""
    return f"/{group}{place}/{kind}/{quote(name, '')}".removesuffix("/")


def seconds_of(timestamp: str) -> float:
    whole = timestamp[:19] + timestamp[19:].lstrip(".0123456789").replace("Z", "+00:00")
    return datetime.datetime.fromisoformat(whole).timestamp()


class Api:
    """With `token`, it speaks as that token's owner, and not as the node."""

    def __init__(self, settings: Settings, token: str = "") -> None:
        self._configured, self._token = settings.kubernetes.kubeconfig, token
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._found: tuple[str | None, float] = None, 0
        self._node = ""
        # Until when the server has asked any caller to wait, on the monotonic clock.
        self.busy_until = 0.0

    @property
    def kubeconfig(self) -> str | None:
        if self._configured is not None:
            return self._configured or None
        path, until = self._found
        if path is None and time.monotonic() >= until:
            kubelet = command_line.find("kubelet")
            named = kubelet and kubelet.path("--kubeconfig")
            path = next((p for p in (named, *KUBECONFIGS) if p and os.path.exists(p)), None)
            self._found = path, time.monotonic() + _SEARCH_EVERY
        return path

    def node_name(self) -> str:
        """The name under which the API server knows this node. It need not be its hostname."""
        if not self._node:
            review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
            found = self.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
            user = found["status"]["userInfo"]["username"]
            is_node = user.startswith("system:node:")
            self._node = user.removeprefix("system:node:") if is_node else os.uname().nodename
        return self._node

    def refresh(self, ahead: float = 0) -> "Connection":
        """A plugin can take seconds, so it is best run before any pod has to wait for it."""
        if (known := self._connection) and time.monotonic() + ahead < known.expires:
            return known
        with self._lock:
            if self._connection and self._connection is not known:
                return self._connection
            if (path := self.kubeconfig) is None:
                raise ApiError("warmpod has no kubeconfig")
            # Imported here, so that a restarted proxy is forwarding before this is loaded.
            from warmpod.kube import kubeconfig

            try:
                made = self._connection = kubeconfig.connect(path, self._token)
            except (OSError, ValueError, KeyError) as error:
                raise ApiError(f"{path}: {error}") from None
            return made

    def get(self, path: str) -> Json:
        return self.call("GET", path)

    def watch(self, path: str) -> Iterator[Json]:
        """Each object that exists, and then each that is made or changed. `path` has a query."""
        query = f"&watch=1&timeoutSeconds={_WATCH}"
        reply = self._open("GET", path + query, None, "application/json", _WATCH + 10)
        from urllib3.exceptions import HTTPError

        try:
            for line in reply:
                if (change := msgspec.json.decode(line))["type"] in ("ADDED", "MODIFIED"):
                    yield change["object"]
        except (HTTPError, ValueError) as error:
            raise ApiError(str(error)) from None
        finally:
            reply.close()

    def call(
        self, method: str, path: str, body: object = None, kind: str = "application/json"
    ) -> Json:
        """Raises ApiError."""
        deadline, has_logged_in_again = time.monotonic() + PATIENCE, False
        while True:
            try:
                return _document(self._open(method, path, body, kind).data)
            except ApiError as error:
                is_busy = error.code == http.HTTPStatus.TOO_MANY_REQUESTS
                # Nodes that start pods together must not come back together.
                pause = error.retry_after * random.uniform(1, 1.25)
                if is_busy and time.monotonic() + pause < deadline:
                    self.busy_until = max(self.busy_until, time.monotonic() + pause)
                    time.sleep(pause)
                elif error.code == http.HTTPStatus.UNAUTHORIZED and not has_logged_in_again:
                    has_logged_in_again = True
                else:
                    raise

    def _open(
        self, method: str, path: str, body: object, kind: str, streams_for: float = 0
    ) -> "BaseHTTPResponse":
        connection = self.refresh()
        from urllib3 import Retry, Timeout
        from urllib3.exceptions import HTTPError

        try:
            reply = connection.pool.request(
                method,
                connection.server + path,
                body=None if body is None else msgspec.json.encode(body),
                headers={**connection.headers, "Content-Type": kind, "User-Agent": "warmpod"},
                timeout=Timeout(connect=TIMEOUT, read=streams_for or TIMEOUT),
                retries=Retry(0, redirect=False, respect_retry_after_header=False),
                preload_content=not streams_for,
            )
            if reply.status < http.HTTPStatus.MULTIPLE_CHOICES:
                return reply
            message = _document(reply.data).get("message")
        except HTTPError as error:
            self._connection = None
            raise ApiError(str(getattr(error, "reason", None) or error)) from None
        if reply.status == http.HTTPStatus.UNAUTHORIZED:
            self._connection = None
        pause = reply.headers.get("Retry-After", "")
        seconds = max(1, int(pause)) if pause.isdecimal() else 1
        raise ApiError(message or f"HTTP status {reply.status}", reply.status, seconds)


def _document(data: bytes) -> Json:
    with suppress(ValueError):
        return msgspec.json.decode(data, type=Json)
    return {}
