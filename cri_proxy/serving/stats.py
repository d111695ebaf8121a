"""Answer the kubelet's calls for the node's stats while a restore has a pod's shim locked.

containerd asks each container's shim in turn, so one locked shim would hold up the whole reply.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence

import grpc

from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.clients.containerd import Containerd
from warmpod.cri_proxy.forward import RUNTIME, Call, Hook, failing_open

# Most restores unlock the shim sooner, and the call then passes through unchanged.
_PATIENCE = 0.25


def hooks(containerd: Containerd, locked: Callable[[], Collection[str]]) -> dict[str, Hook]:
    """`locked` gives the sandboxes whose shims are locked."""

    async def around(method: str, request: bytes, sandboxes: Collection[str]) -> bytes | None:
        narrowed = _NARROWED[method](request, await containerd.containers(), sandboxes)
        replies = await asyncio.gather(
            *(containerd.ask(method, each) for each in narrowed), return_exceptions=True
        )
        # A pod may have been removed meanwhile. Lists of stats are joined by joining their bytes.
        if any(not isinstance(reply, bytes | grpc.aio.AioRpcError) for reply in replies):
            return None
        return b"".join(reply for reply in replies if isinstance(reply, bytes))

    def hook_for(method: str) -> Hook:
        async def hook(call: Call) -> bytes:
            usual = asyncio.ensure_future(call.send())
            try:
                while not (await asyncio.wait([usual], timeout=_PATIENCE))[0]:
                    with failing_open("collecting stats pod by pod"):
                        if sandboxes := locked():
                            reply = await around(method, call.request, sandboxes)
                            if reply is not None and not usual.done():
                                return reply
                return usual.result()
            finally:
                usual.cancel()

        return hook

    return {RUNTIME + method: hook_for(method) for method in _NARROWED}


def _for_containers(
    data: bytes, containers: list[cri.Container], locked: Collection[str]
) -> list[cri.ListContainerStatsRequest]:
    """One request for each other pod. If a filter matches nothing, containerd asks every shim."""
    wanted, found = cri.ListContainerStatsRequest.FromString(data).filter, {}
    for container in containers:
        if (
            container.pod_sandbox_id not in locked
            and container.id.startswith(wanted.id)
            and container.pod_sandbox_id.startswith(wanted.pod_sandbox_id)
            and dict(wanted.label_selector).items() <= dict(container.labels).items()
        ):
            request = found[container.pod_sandbox_id] = cri.ListContainerStatsRequest()
            request.filter.CopyFrom(wanted)
            request.filter.pod_sandbox_id = container.pod_sandbox_id
    return list(found.values())


def _for_sandboxes(
    data: bytes, containers: list[cri.Container], locked: Collection[str]
) -> list[cri.ListPodSandboxStatsRequest]:
    wanted, found = cri.ListPodSandboxStatsRequest.FromString(data).filter, []
    for sandbox in sorted({container.pod_sandbox_id for container in containers}):
        if sandbox not in locked and sandbox.startswith(wanted.id):
            found.append(request := cri.ListPodSandboxStatsRequest())
            request.filter.CopyFrom(wanted)
            request.filter.id = sandbox
    return found


_NARROWED: dict[str, Callable[[bytes, list[cri.Container], Collection[str]], Sequence[object]]] = {
    "ListContainerStats": _for_containers,
    "ListPodSandboxStats": _for_sandboxes,
}
