"""The calls that the proxy makes on its own behalf. None of them changes anything."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

import grpc
import msgspec

from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.forward import LIMITS, RUNTIME

_TIMEOUT = 10
_EXITED = 2
_EXIT_POLLS, _POLL = 100, 0.1


class Inspected(NamedTuple):
    status: cri.ContainerStatus
    spec: dict[str, Any]
    pid: int


def connect(path: str) -> grpc.aio.Channel:
    options = [
        *LIMITS,
        ("grpc.enable_retries", 0),
        ("grpc.default_authority", "localhost"),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 200),
    ]
    return grpc.aio.insecure_channel(f"unix:{path}", options)


def is_down(error: grpc.aio.AioRpcError) -> bool:
    """Whether containerd would have refused any call, because it is stopped or starting."""
    is_starting = "server is not initialized yet" in (error.details() or "")
    return is_starting or error.code() is grpc.StatusCode.UNAVAILABLE


class Containerd:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel

    async def ask(self, method: str, request: Any, *, patient: bool = False) -> bytes:
        stub: Any = self._channel.unary_unary(RUNTIME + method)
        timeout = None if patient else _TIMEOUT
        reply: bytes = await stub(
            request.SerializeToString(), timeout=timeout, wait_for_ready=patient
        )
        return reply

    async def status(self) -> cri.StatusResponse:
        reply = await self.ask("Status", cri.StatusRequest(verbose=True))
        return cri.StatusResponse.FromString(reply)

    async def sandbox(self, sandbox_id: str) -> cri.PodSandboxStatus:
        request = cri.PodSandboxStatusRequest(pod_sandbox_id=sandbox_id)
        reply = await self.ask("PodSandboxStatus", request)
        return cri.PodSandboxStatusResponse.FromString(reply).status

    async def containers(self) -> list[cri.Container]:
        reply = await self.ask("ListContainers", cri.ListContainersRequest())
        return list(cri.ListContainersResponse.FromString(reply).containers)

    async def container(self, container_id: str) -> Inspected:
        request = cri.ContainerStatusRequest(container_id=container_id, verbose=True)
        reply = cri.ContainerStatusResponse.FromString(await self.ask("ContainerStatus", request))
        info = msgspec.json.decode(reply.info["info"])
        return Inspected(reply.status, info["runtimeSpec"], info["pid"])

    async def pid(self, container_id: str) -> int | None:
        """0 if it has exited or is gone. None if it is yet to start, or containerd does not say."""
        try:
            found = await self.container(container_id)
        except grpc.aio.AioRpcError as error:
            return 0 if error.code() is grpc.StatusCode.NOT_FOUND else None
        return 0 if found.status.state == _EXITED else found.pid or None

    async def has_started(self, container_id: str) -> bool:
        """False only if containerd says that it never ran."""
        with suppress(grpc.aio.AioRpcError):
            return bool((await self.container(container_id)).status.started_at)
        return True

    async def exit_code(self, container_id: str) -> int | None:
        """For one that has just exited, which containerd takes a moment to note."""
        with suppress(grpc.aio.AioRpcError):
            for _ in range(_EXIT_POLLS):
                if (status := (await self.container(container_id)).status).state == _EXITED:
                    return status.exit_code
                await asyncio.sleep(_POLL)
        return None

    async def has_container(self, container_id: str) -> bool:
        """Waits for containerd to be up."""
        request = cri.ContainerStatusRequest(container_id=container_id)
        try:
            await self.ask("ContainerStatus", request, patient=True)
        except grpc.aio.AioRpcError as error:
            return error.code() is not grpc.StatusCode.NOT_FOUND
        return True
