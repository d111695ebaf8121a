"""Pass every gRPC call on as bytes, with its deadline, metadata, cancellation and status."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc

from warmpod.cri_proxy.status.counters import COUNTERS

log = logging.getLogger(__name__)

RUNTIME = "/runtime.v1.RuntimeService/"
IMAGES = "/runtime.v1.ImageService/"
# containerd's own limit is 16 MiB. With room above it, its error is the one that callers see.
LIMITS = [("grpc.max_receive_message_length", 64 << 20), ("grpc.max_send_message_length", -1)]

# Any call can travel as a two-way stream, and unknown ones do. These take a cheaper path.
UNARY = {
    *(
        RUNTIME + name
        for name in """Version Status RuntimeConfig UpdateRuntimeConfig RunPodSandbox StopPodSandbox
        RemovePodSandbox PodSandboxStatus ListPodSandbox PodSandboxStats ListPodSandboxStats
        CreateContainer StartContainer StopContainer RemoveContainer ListContainers ContainerStatus
        UpdateContainerResources ReopenContainerLog ExecSync Exec Attach PortForward ContainerStats
        ListContainerStats CheckpointContainer""".split()  # noqa: SIM905
    ),
    *(IMAGES + name for name in ("ListImages", "ImageStatus", "ImageFsInfo")),
}
_HALF_CLOSE_WAIT = 0.25
# One second in all, which is several times the pause between two attempts to connect.
_RECONNECT_POLLS, _RECONNECT_POLL = 50, 0.02


class CallError(Exception):
    """The answer to a call that warmpod serves itself."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class Call:
    """One unary call on its way to containerd. It is sent at most once."""

    def __init__(self, request: bytes, stub: Any, context: Any) -> None:
        self.request, self._stub, self._context = request, stub, context
        self.seconds_upstream = 0.0

    @property
    def seconds_left(self) -> float | None:
        left: float | None = self._context.time_remaining()
        return left

    async def send(self, request: bytes | None = None) -> bytes:
        context = self._context
        call = self._stub(self.request if request is None else request, **_passed_on(context))
        sent = time.perf_counter()
        try:
            reply: bytes = await call
        finally:
            self.seconds_upstream = time.perf_counter() - sent
        if first := await call.initial_metadata():
            await context.send_initial_metadata(tuple(first))
        if last := await call.trailing_metadata():
            context.set_trailing_metadata(tuple(last))
        return reply


Hook = Callable[[Call], Awaitable[bytes]]
Rewrite = Callable[[bytes], bytes]


@contextmanager
def failing_open(what: str) -> Iterator[None]:
    """Around our own part in a call: whatever goes wrong there, the call itself goes on."""
    try:
        yield
    except Exception:
        log.exception("%s failed; carrying on without it", what)


class Forwarder(grpc.GenericRpcHandler):
    def __init__(
        self, channel: grpc.aio.Channel, hooks: Mapping[str, Hook], rewrites: Mapping[str, Rewrite]
    ) -> None:
        self._channel, self._rewrites = channel, rewrites
        self._unary = {method: self._for_unary(method, hooks.get(method)) for method in UNARY}

    def service(self, details: Any) -> Any:
        return self._unary.get(details.method) or self._for_stream(details.method)

    def _rewritten(self, method: str, reply: bytes) -> bytes:
        if rewrite := self._rewrites.get(method):
            with failing_open(f"rewriting a reply to {method}"):
                return rewrite(reply)
        return reply

    async def _reconnected(self) -> None:
        """After a failed attempt to connect, gRPC refuses every call until the next attempt.

        containerd may be back by then, and a kubelet exits if its first call is refused.
        """
        for _ in range(_RECONNECT_POLLS):
            if self._channel.get_state() is not grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                return
            await asyncio.sleep(_RECONNECT_POLL)

    def _for_unary(self, method: str, hook: Hook | None) -> Any:
        stub: Any = self._channel.unary_unary(method)
        name = method.rpartition("/")[2]

        async def handle(request: bytes, context: Any) -> bytes:
            await self._reconnected()
            call, began = Call(request, stub, context), time.perf_counter()
            code = grpc.StatusCode.UNKNOWN
            try:
                reply = self._rewritten(method, await (hook(call) if hook else call.send()))
                code = grpc.StatusCode.OK
                return reply
            except grpc.aio.AioRpcError as error:
                code = error.code()
                await _fail(context, error)
            except CallError as error:
                code = error.code
                await context.abort(error.code, str(error))
            except asyncio.CancelledError:
                code = grpc.StatusCode.CANCELLED
                raise
            finally:
                with failing_open("counting a call"):
                    seconds = time.perf_counter() - began
                    COUNTERS.call(name, code.name, seconds, seconds - call.seconds_upstream)
            raise AssertionError("abort returned")

        return grpc.unary_unary_rpc_method_handler(handle)

    def _for_stream(self, method: str) -> Any:
        async def handle(requests: AsyncIterator[bytes], context: Any) -> None:
            await self._reconnected()
            call = await self._begin(method, requests, context)
            try:
                if first := await call.initial_metadata():
                    await context.send_initial_metadata(tuple(first))
                async for reply in call:
                    await context.write(self._rewritten(method, reply))
                context.set_trailing_metadata(tuple(await call.trailing_metadata()))
                COUNTERS.listings += method == f"{RUNTIME}StreamPodSandboxes"
            except grpc.aio.AioRpcError as error:
                await _fail(context, error)
            finally:
                call.cancel()

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _begin(self, method: str, requests: AsyncIterator[bytes], context: Any) -> Any:
        """If the other side ends a call while a stream is being written, gRPC loses the status.

        So a call that has only one request, as every CRI call so far does, is sent in one piece.
        """
        early: list[bytes] = []
        coming = asyncio.ensure_future(anext(requests, None))
        while len(early) < 2 and (await asyncio.wait([coming], timeout=_HALF_CLOSE_WAIT))[0]:
            if (request := coming.result()) is None:
                break
            early.append(request)
            coming = asyncio.ensure_future(anext(requests, None))

        async def every_request() -> AsyncIterator[bytes]:
            for request in early:
                yield request
            following = await coming
            while following is not None:
                yield following
                following = await anext(requests, None)

        if len(early) == 1 and coming.done() and coming.result() is None:
            stub: Any = self._channel.unary_stream(method)
            return stub(early[0], **_passed_on(context))
        stub = self._channel.stream_stream(method)
        return stub(every_request(), **_passed_on(context))


def _passed_on(context: Any) -> dict[str, Any]:
    metadata = tuple(item for item in context.invocation_metadata() if item[0] != "user-agent")
    left = context.time_remaining()
    # gRPC takes a timeout of zero to mean none.
    return {"metadata": metadata, "timeout": None if left is None else max(left, 1e-6)}


async def _fail(context: Any, error: grpc.aio.AioRpcError) -> None:
    await context.abort(error.code(), error.details() or "", tuple(error.trailing_metadata() or ()))
