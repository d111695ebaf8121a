"""Send a probe or a hook to one's own pod."""

import asyncio
import http.client
import socket
import ssl
from typing import NamedTuple

from warmpod.api.errors import printable
from warmpod.api.probes import Probe, Protocol
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.oci.runc import Runc, RuncError, RuncTimeout
from warmpod.snapshot.answers import MAX_BYTES

_LOOPBACK = ("127.0.0.1", "::1")
_SERVING = 1
# The mark of the packets of warmpod's own probes.
MARK = 0x77710000


class Failure(NamedTuple):
    why: str
    # Nothing listens yet, so asking again soon costs the container nothing.
    unheard: bool = False
    is_timeout: bool = False


class Prober:
    def __init__(self, pod: PodNetwork, runc: Runc, addresses: tuple[str, ...]) -> None:
        self.pod, self._runc, self._addresses = pod, runc, addresses

    def check(self, probe: Probe, answer: bytearray | None = None) -> Failure | None:
        """`answer` gets the reply's body or the command's output, until it is over MAX_BYTES."""
        if probe.protocol is Protocol.EXEC:
            try:
                self._runc.execute(probe.command, probe.timeout, answer, MAX_BYTES)
            except RuncError as error:
                return Failure(str(error), is_timeout=isinstance(error, RuncTimeout))
            return None
        failures = []
        for host in (*self._addresses, *_LOOPBACK):
            failure = self.pod.run(send(probe, host, answer))
            if failure is None or not failure.unheard:
                return failure
            failures.append(failure)
        return failures[0]


async def send(probe: Probe, host: str, answer: bytearray | None = None) -> Failure | None:
    """Must run on the pod's loop."""
    try:
        return await asyncio.wait_for(_send(probe, host, answer), probe.timeout)
    except (TimeoutError, asyncio.TimeoutError):
        return Failure(f"no answer within {probe.timeout:g} s", is_timeout=True)
    except (OSError, http.client.HTTPException, ValueError) as error:
        return Failure(printable(str(error) or type(error).__name__))


async def _send(probe: Probe, host: str, answer: bytearray | None) -> Failure | None:
    try:
        connection = await connect(host, probe.port, MARK)
    except OSError:
        return Failure(f"nothing listens on port {probe.port}", unheard=True)
    with connection:
        if probe.protocol in (Protocol.HTTP, Protocol.HTTPS):
            return await asyncio.to_thread(_http, probe, host, connection, answer)
    return await _grpc(probe, host) if probe.protocol is Protocol.GRPC else None


async def connect(host: str, port: int, mark: int) -> socket.socket:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        line.setblocking(False)
        await asyncio.get_running_loop().sock_connect(line, (host, port))
        return line.dup()


def unverified_tls() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _http(
    probe: Probe, host: str, connection: socket.socket, answer: bytearray | None
) -> Failure | None:
    """As the kubelet does, it trusts any certificate and takes 200 to 399 as success."""
    connection.settimeout(probe.timeout)
    client = http.client.HTTPConnection(host, probe.port)
    if probe.protocol is Protocol.HTTPS:
        connection = unverified_tls().wrap_socket(connection)
    client.sock = connection
    try:
        headers = {"User-Agent": "warmpod", "Connection": "close", **dict(probe.headers)}
        client.request(probe.method, probe.path, probe.body.encode() or None, headers)
        reply = client.getresponse()
        while part := reply.read(1 << 16):
            if answer is not None:
                answer += part
                if len(answer) > MAX_BYTES:
                    break
    finally:
        client.close()
    return None if 200 <= reply.status < 400 else Failure(f"HTTP status {reply.status}")


async def _grpc(probe: Probe, host: str) -> Failure | None:
    # Imported on the pod's loop, so that gRPC's own threads start in the pod's namespace.
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    target = f"ipv6:[{host}]:{probe.port}" if ":" in host else f"ipv4:{host}:{probe.port}"
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(target, options) as channel:
        request = health_pb2.HealthCheckRequest(service=probe.path)
        try:
            reply = await health_pb2_grpc.HealthStub(channel).Check(request)
        except grpc.aio.AioRpcError as error:
            return Failure(f"gRPC status {error.code().name}")
    return None if reply.status == _SERVING else Failure("the service is not serving")
