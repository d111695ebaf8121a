"""Stands behind the gate on the ports that the kubelet probes. All of it runs on the pod's loop.

It never passes a caller's bytes to the container while the gate is closed. It answers a probe by
sending its own, or with success while the container is paused. Any other connection waits.
If that is a lifecycle hook, the capture is told to give way.
"""

import asyncio
import os
import re
import socket
import ssl
import time
from asyncio import StreamReader, StreamWriter
from collections import Counter, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from warmpod.api.probes import Probe, Protocol
from warmpod.lifecycle.plan import LivenessProbes
from warmpod.linux.syscalls import closing, through
from warmpod.shim.net import prober

# Above the ephemeral range, where servers seldom listen.
PORTS = range(61900, 62000)
# The mark of a held connection that is passed on. The gate of another container drops it.
RELAYED = 0x77700000
_MAX_HEAD = 8192
_MAX_HELD = 512
_PROBE_AGENT, _HOOK_AGENT = "kube-probe/", "kube-lifecycle/"
_LINGER = 600
# A scanner that has said nothing hangs up within this many seconds.
_GREETING_WAIT = 6
_RETRIES, _RETRY_SPAN = 3, 10
_METRICS = re.compile(r"/metrics/?$")
_SERVING, _NOT_SERVING = 1, 2


class HttpGet(NamedTuple):
    path: str
    # In lower case.
    agent: str

    @classmethod
    def parse(cls, head: bytes) -> "HttpGet | None":
        text = head.decode("latin-1")
        words, agent = text.split(" ", 2), re.search(r"\r\nuser-agent: (.*?)\r\n", text.lower())
        is_get = len(words) == 3 and words[0] == "GET"
        return cls(words[1], agent[1] if agent else "") if is_get else None

    def is_scrape(self) -> bool:
        path = unquote(self.path.partition("?")[0])
        return bool(_METRICS.search(path)) or self.agent.startswith("prometheus/")

    def is_call(self, call: Probe, port: int, usual_agent: str) -> bool:
        own = [value.lower() for name, value in call.headers if name.lower() == "user-agent"]
        is_sender = self.agent.startswith(usual_agent) or self.agent in own
        return is_sender and call.port == port and unquote(call.path) == unquote(self.path)


class Responder:
    def __init__(
        self, liveness: LivenessProbes, address: str, on_hook: Callable[[], None] = lambda: None
    ) -> None:
        self._liveness, self._address, self._on_hook = liveness, address, on_hook
        self._covering, self._opened = asyncio.Event(), asyncio.Event()
        self._stops: list[Callable[[], object]] = []
        self._callers: set[asyncio.Task[Any]] = set()
        self._grpc_servers: list[Any] = []
        self._failing: set[Probe] = set()
        # By port and address: the connections that wait, and when the last empty ones were made.
        self._waiting: dict[StreamReader, tuple[float, tuple[int, str]]] = {}
        self._empty: deque[tuple[float, tuple[int, str]]] = deque(maxlen=_MAX_HELD)

    async def answer_for(self, port: int) -> int:
        """Start answering for `port`. Returns the port to redirect it to."""
        calls = (*self._liveness.probes, *self._liveness.pre_stop)
        protocols = {call.protocol for call in calls if call.port == port}
        listener = _listener()
        ours: int = listener.getsockname()[1]
        if Protocol.GRPC in protocols:
            listener.close()
            await self._serve_grpc(port, ours)
            return ours
        tls = _throwaway_tls() if Protocol.HTTPS in protocols else None
        server = await asyncio.start_server(
            lambda reader, writer: self._serve(port, reader, writer, bool(tls)),
            sock=listener,
            ssl=tls,
        )
        self._stops.append(server.close)
        return ours

    async def cover(self) -> None:
        """Another container that has yet to start must not be taken for started."""
        others = self._liveness.others
        results = await asyncio.gather(*(prober.send(probe, self._address) for probe in others))
        self._failing = {probe for probe, failure in zip(others, results, strict=True) if failure}
        self._covering.set()

    async def awaited(self, node: Collection[str]) -> set[int]:
        """The ports that another pod waits for. One that tries again and again is no scanner."""
        recent = Counter(who for at, who in self._empty if time.monotonic() - at < _RETRY_SPAN)
        callers = [who for who, count in recent.items() if count >= _RETRIES]
        for reader, (since, who) in self._waiting.items():
            if since <= time.monotonic() and not reader.at_eof() and not reader.exception():
                callers.append(who)
        return {port for port, address in callers if address not in node}

    async def open(self) -> None:
        self._opened.set()

    async def finish(self) -> None:
        """Connections that were held go through this process until they end."""
        # A caller that was redirected just before the gate opened is still connecting.
        await asyncio.sleep(1 if self._stops or self._grpc_servers else 0)
        for stop in self._stops:
            stop()
        for server in self._grpc_servers:
            await server.stop(1)
        if self._callers:
            await asyncio.wait(self._callers, timeout=_LINGER)

    @property
    def _is_held(self) -> bool:
        return self._covering.is_set() or self._opened.is_set()

    async def _passes(self, probe: Probe) -> bool:
        if probe in self._failing:
            return await prober.send(probe, self._address) is None
        if self._covering.is_set():
            return True
        sent = asyncio.ensure_future(prober.send(probe, self._address))
        covering = asyncio.ensure_future(self._covering.wait())
        await asyncio.wait([sent, covering], return_when=asyncio.FIRST_COMPLETED)
        covering.cancel()
        return self._covering.is_set() or sent.result() is None

    async def _serve(
        self, port: int, reader: StreamReader, writer: StreamWriter, is_tls: bool
    ) -> None:
        task = asyncio.current_task()
        assert task
        self._callers.add(task)
        try:
            with suppress(OSError):
                head = await self._head(reader)
                if self._is_hook(port, head):
                    self._on_hook()
                    return await self._hold(port, head, reader, writer, is_tls)
                verdict = await self._verdict(port, head)
                who = port, writer.get_extra_info("peername")[0].removeprefix("::ffff:")
                if verdict is not None or is_tls:
                    status = b"200 OK" if verdict else b"503 Service Unavailable"
                    writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n" % status)
                    writer.write(b"Connection: close\r\n\r\n")
                    await writer.drain()
                elif self._liveness.is_exposed and not self._is_held:
                    writer.transport.abort()
                elif (head or not reader.at_eof()) and len(self._callers) <= _MAX_HELD:
                    self._waiting[reader] = time.monotonic() + _GREETING_WAIT * (not head), who
                    try:
                        await self._hold(port, head, reader, writer, is_tls)
                    finally:
                        del self._waiting[reader]
                else:
                    self._empty.append((time.monotonic(), who))
        finally:
            self._callers.discard(task)
            writer.close()

    async def _head(self, reader: StreamReader) -> bytes:
        """The kubelet sends a whole request at once. Some clients wait for the server to speak."""
        head = b""
        with suppress(asyncio.TimeoutError):
            while b"\r\n\r\n" not in head and len(head) < _MAX_HEAD:
                if not (data := await asyncio.wait_for(reader.read(_MAX_HEAD), 0.5)):
                    break
                head += data
        return head

    def _is_hook(self, port: int, head: bytes) -> bool:
        if (request := HttpGet.parse(head)) is None:
            return False
        if self._liveness.any_path:
            return request.agent.startswith(_HOOK_AGENT)
        return any(request.is_call(hook, port, _HOOK_AGENT) for hook in self._liveness.pre_stop)

    async def _verdict(self, port: int, head: bytes) -> bool | None:
        """None if the caller is neither the kubelet nor a scraper."""
        if (request := HttpGet.parse(head)) is None:
            return None
        for probe in self._liveness.probes:
            if request.is_call(probe, port, _PROBE_AGENT):
                return await self._passes(probe)
        is_kubelet = request.agent.startswith(_PROBE_AGENT)
        if is_kubelet and self._liveness.any_path:
            return await self._passes(Probe(Protocol.HTTP, port, request.path))
        # What is left is a readiness probe, and behind a closed gate the pod is not ready.
        return False if (is_kubelet or request.is_scrape()) and not self._opened.is_set() else None

    async def _hold(
        self, port: int, head: bytes, reader: StreamReader, writer: StreamWriter, is_tls: bool
    ) -> None:
        await self._opened.wait()
        # Not over loopback, which servers tend to trust.
        address = writer.get_extra_info("sockname")[0].removeprefix("::ffff:")
        tls = prober.unverified_tls() if is_tls else None
        line = await prober.connect(address, port, RELAYED)
        name = address if tls else None
        answers, requests = await asyncio.open_connection(sock=line, ssl=tls, server_hostname=name)
        try:
            requests.write(head)
            await asyncio.gather(_copy(reader, requests), _copy(answers, writer))
        finally:
            requests.close()

    async def _serve_grpc(self, port: int, ours: int) -> None:
        import grpc
        from grpc_health.v1 import health_pb2

        async def check(request: Any, _: object) -> Any:
            wanted = (Protocol.GRPC, port, request.service)
            probes = [p for p in self._liveness.probes if (p.protocol, p.port, p.path) == wanted]
            passes = bool(probes) and await self._passes(probes[0])
            return health_pb2.HealthCheckResponse(status=_SERVING if passes else _NOT_SERVING)

        async def unavailable(_: object, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is starting")

        class Methods(grpc.GenericRpcHandler):
            def service(self, details: Any) -> Any:
                if details.method != "/grpc.health.v1.Health/Check":
                    return grpc.stream_stream_rpc_method_handler(unavailable)
                return grpc.unary_unary_rpc_method_handler(
                    check,
                    health_pb2.HealthCheckRequest.FromString,
                    health_pb2.HealthCheckResponse.SerializeToString,
                )

        server = grpc.aio.server(handlers=[Methods()])
        server.add_insecure_port(f"[::]:{ours}")
        await server.start()
        self._grpc_servers.append(server)


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()


def _listener() -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    for port in PORTS:
        with suppress(OSError):
            return socket.create_server(("", port), family=family, dualstack_ipv6=both)
    raise OSError(f"no port from {PORTS.start} to {PORTS.stop} is free in the pod")


def _throwaway_tls() -> ssl.SSLContext:
    """The kubelet checks no certificate."""
    import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name.from_rfc4514_string("CN=warmpod gate")
    ends = now + datetime.timedelta(days=1)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now, ends)
    pem = serialization.Encoding.PEM
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with closing(os.memfd_create("certificate")) as fd:
        plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        os.write(fd, key.private_bytes(pem, *plain))
        os.write(fd, draft.sign(key, hashes.SHA256()).public_bytes(pem))
        context.load_cert_chain(through(fd))
    return context
