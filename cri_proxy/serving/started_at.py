"""Report a restored container's start earlier. The kubelet counts initialDelaySeconds from it."""

from collections.abc import Callable, Mapping
from typing import Any

from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.forward import RUNTIME, Rewrite
from warmpod.cri_proxy.supervision.supervisor import Supervisor

_REPLIES: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "ContainerStatus": (cri.ContainerStatusResponse, lambda reply: [reply.status]),
    "PodSandboxStatus": (cri.PodSandboxStatusResponse, lambda reply: reply.containers_statuses),
    "GetContainerEvents": (cri.ContainerEventResponse, lambda reply: reply.containers_statuses),
}


def rewrites(
    supervisors: Mapping[str, Supervisor], others: Mapping[str, Rewrite]
) -> dict[str, Rewrite]:
    """`others` with these added."""

    def rewriting(method: str) -> Rewrite:
        (kind, statuses), first = _REPLIES[method], others.get(RUNTIME + method, lambda data: data)

        def rewrite(data: bytes) -> bytes:
            data = first(data)
            moved = {
                name: supervisor
                for name, supervisor in supervisors.items()
                if supervisor.may_have_head_start and name.encode() in data
            }
            if not moved:
                return data
            reply = kind.FromString(data)
            for status in statuses(reply):
                if status.id in moved and status.started_at:
                    status.started_at -= round(
                        moved[status.id].folder.read_state().head_start * 1e9
                    )
            rewritten: bytes = reply.SerializeToString()
            return rewritten

        return rewrite

    return {**others, **{RUNTIME + method: rewriting(method) for method in _REPLIES}}
