"""Ask containerd, or the proxy in front of it. No call here changes anything."""

import re
from typing import Any

import grpc
import msgspec

from warmpod.api.errors import WarmpodError, printable
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.forward import LIMITS, RUNTIME
from warmpod.cri_proxy.serving import handlers
from warmpod.cri_proxy.status.about import METHOD, About

_TIMEOUT = 10
_OPTIONS = [
    *LIMITS,
    ("grpc.default_authority", "localhost"),
    # Or a new channel would inherit the back-off of the last one that failed.
    ("grpc.use_local_subchannel_pool", 1),
]


def _ask(socket: str, method: str, request: bytes = b"") -> bytes:
    with grpc.insecure_channel(f"unix:{socket}", _OPTIONS) as channel:
        stub: Any = channel.unary_unary(method)
        try:
            reply: bytes = stub(request, timeout=_TIMEOUT)
        except grpc.RpcError as error:
            cause = printable((error.details() or "").rpartition(": ")[2], 200)
            raise WarmpodError(f"{socket} does not answer ({cause})") from None
    return reply


def version(socket: str) -> str:
    """The runtime's version. Raises unless the runtime is containerd."""
    found = cri.VersionResponse.FromString(_ask(socket, f"{RUNTIME}Version"))
    if found.runtime_name != "containerd":
        raise WarmpodError(
            f"{socket} belongs to {printable(found.runtime_name)}", "warmpod needs containerd."
        )
    return printable(found.runtime_version)


def numbers(text: str) -> tuple[int, ...]:
    """The major and minor version, such as (1, 7) for v1.7.24-k3s1."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def status(socket: str) -> cri.StatusResponse:
    request = cri.StatusRequest(verbose=True).SerializeToString()
    return cri.StatusResponse.FromString(_ask(socket, f"{RUNTIME}Status", request))


def conditions(socket: str) -> frozenset[str]:
    """The runtime conditions that are true, such as NetworkReady."""
    return frozenset(item.type for item in status(socket).status.conditions if item.status)


def routed_pods(containerd: str) -> list[str]:
    """The running pods that have one of warmpod's handlers."""
    reply = cri.ListPodSandboxResponse.FromString(_ask(containerd, f"{RUNTIME}ListPodSandbox"))
    return sorted(
        printable(f"{sandbox.metadata.namespace}/{sandbox.metadata.name}")
        for sandbox in reply.items
        if handlers.is_ours(sandbox.runtime_handler) and sandbox.state == 0
    )


def about(proxy: str) -> About:
    return msgspec.json.decode(_ask(proxy, METHOD), type=About)
