"""Which of a pod's packets show that a container is in use.

The container gets and answers every packet, whatever is decided here. A packet that is wrongly
passed over delays a wake, and one that is wrongly counted delays a sleep.
"""

import ipaddress
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

from warmpod.api.probes import Protocol
from warmpod.lifecycle.plan import Sleep
from warmpod.shim.net import mesh
from warmpod.shim.net.packets import Packet

# An address and a port.
End = tuple[bytes, int]

_MAX_FLOWS = 4096
_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r\n")
# A mesh passes the kubelet's probes on with their agent, and on a path that the spec has lost.
_KUBELET = re.compile(rb"\r\nuser-agent: kube-(probe|lifecycle)/", re.IGNORECASE)
# No reply follows a pong, or an acknowledgement of HTTP/2. Even in TLS they are no larger.
_LARGEST_CONTROL_FRAME = 80
# A probe's connection lasts no longer than this, beyond its timeout.
_BRIEF = 1


class Sockets(NamedTuple):
    # The ports on which any container of the pod listens.
    served: Collection[int] = ()
    # The local and the remote port of each of this container's sockets.
    own: Collection[tuple[int, int]] = ()

    def has_port(self, port: int) -> bool:
        return any(local == port for local, _ in self.own)


@dataclass
class _Flow:
    # Until then it is taken for a probe, whatever it carries.
    excused_until: float = 0
    # Its latest request was a probe or a scrape.
    is_routine: bool = False
    # How it uses the container. Empty if it does not, and None until that has been looked up.
    use: str | None = None
    # The server's port and the client's, while the client has asked and got nothing.
    unanswered: tuple[int, int] | None = None


class Traffic:
    """`own` are the pod's addresses, and `node` are those from which the kubelet probes it."""

    def __init__(
        self,
        sleep: Sleep,
        own: Collection[bytes],
        node: Collection[bytes],
        has_company: bool,
        read_sockets: Callable[[], Sockets],
    ) -> None:
        self._own, self._node, self._has_company = own, node, has_company
        self._read_sockets, self._sockets = read_sockets, Sockets()
        self._flows: dict[frozenset[End], _Flow] = {}
        self._probed = {(probe.port, unquote(probe.path or "/")) for probe in sleep.probes}
        self._metrics = {"/metrics", "/metrics/", sleep.metrics_path}
        self._unreadable = _UnreadableProbes(sleep)
        # While the kubelet's probes are told apart for certain: where they come from.
        self.probers: Collection[End] | None = None

    def use(self, packet: Packet, now: float, is_probing: bool = False) -> str:
        """Empty if the packet is no sign of use.

        With `is_probing`, a probe's command runs, and may call the server from inside the pod.
        """
        source, target = (packet.source, packet.source_port), (packet.target, packet.target_port)
        key = frozenset((source, target))
        if packet.is_opening or key not in self._flows:
            self._add(key, _Flow(self._excuse(packet, now, is_probing)))
        flow = self._flows[key]
        if not packet.size or now < flow.excused_until or not key.isdisjoint(self.probers or ()):
            return ""
        request = _REQUEST_LINE.match(packet.payload) if self._is_local(packet.target) else None
        if request:
            flow.is_routine = self._is_routine(packet, request[1], request[2])
        elif self._is_inbound(packet):
            flow.is_routine = False
        if flow.is_routine:
            return ""
        if flow.use is None:
            flow.use = self._look_up(packet)
        if not self._is_inbound(packet):
            flow.unanswered = None
        elif flow.use and not packet.is_udp and (request or packet.size > _LARGEST_CONTROL_FRAME):
            flow.unanswered = packet.target_port, packet.source_port
        return flow.use

    def unanswered(self) -> str:
        """A request that the container has received, and whose connection it still holds."""
        flows = [flow for flow in self._flows.values() if flow.unanswered]
        if flows:
            self._sockets = self._read_sockets()
        for flow in flows:
            if flow.unanswered and flow.unanswered in self._sockets.own:
                return f"a request on port {flow.unanswered[0]} has no reply yet"
            flow.unanswered = None
        return ""

    def forget(self) -> None:
        """Call it when packets have been missed."""
        self._flows.clear()

    def _add(self, key: frozenset[End], flow: _Flow) -> None:
        if len(self._flows) >= _MAX_FLOWS:
            del self._flows[next(iter(self._flows))]
        self._flows[key] = flow

    def _is_local(self, address: bytes) -> bool:
        return address in self._own or ipaddress.ip_address(address).is_loopback

    def _is_inbound(self, packet: Packet) -> bool:
        return packet.target_port in self._sockets.served and self._is_local(packet.target)

    def _excuse(self, packet: Packet, now: float, is_probing: bool) -> float:
        if not packet.is_opening:
            return 0
        is_command = is_probing and self._is_local(packet.source)
        may_be_probe = packet.source in self._node and self.probers is None
        if is_command or (may_be_probe and self._unreadable.takes(packet.target_port, now)):
            return now + self._unreadable.longest + _BRIEF
        return 0

    def _is_routine(self, packet: Packet, method: bytes, target: bytes) -> bool:
        if method not in (b"GET", b"HEAD"):
            return False
        if packet.target_port not in self._sockets.served:
            self._sockets = self._read_sockets()
        path = unquote(target.decode("latin-1"))
        is_probe = (packet.target_port, path) in self._probed or _KUBELET.search(packet.payload)
        return bool(is_probe) or path.partition("?")[0] in self._metrics

    def _look_up(self, packet: Packet) -> str:
        is_inside = self._is_local(packet.source) and self._is_local(packet.target)
        ends = [(packet.source_port, packet.target), (packet.target_port, packet.source)]
        port, peer = ends[not self._is_local(packet.source)]
        if is_inside or port not in self._sockets.served:
            self._sockets = self._read_sockets()
        sockets = self._sockets
        if is_inside:
            own = [port for port, _ in ends if sockets.has_port(port)]
            served = min((port for port, _ in ends if port in sockets.served), default=port)
            return f"traffic inside its pod on port {served}" if len(own) == 1 else ""
        if mesh.TUNNEL in (packet.source_port, packet.target_port) and not sockets.has_port(port):
            return ""
        # A sidecar may pass a request on by a way that cannot be seen, such as a Unix socket.
        if port in sockets.served:
            return f"traffic on port {port}"
        is_own = sockets.has_port(port) or not self._has_company
        is_noise = packet.is_udp and not (sockets.has_port(port) or self._is_local(packet.source))
        return f"traffic with {ipaddress.ip_address(peer)}" if is_own and not is_noise else ""


class _UnreadableProbes:
    """HTTPS and gRPC probes look like requests. So as many as the kubelet sends are not counted."""

    def __init__(self, sleep: Sleep) -> None:
        self._rates: dict[int, float] = {}
        for probe, period in zip(sleep.probes, sleep.periods, strict=True):
            if probe.protocol in (Protocol.HTTPS, Protocol.GRPC):
                self._rates[probe.port] = self._rates.get(probe.port, 0) + 1.05 / period
        self.longest = max((probe.timeout for probe in sleep.probes), default=0)
        self._most = 2.0 * len(sleep.probes)
        self._credit = dict.fromkeys(self._rates, (self._most, 0.0))

    def takes(self, port: int, now: float) -> bool:
        if port not in self._rates:
            return False
        before, since = self._credit[port]
        credit = min(self._most, before + (now - since) * self._rates[port])
        self._credit[port] = credit - (credit >= 1), now
        return credit >= 1
