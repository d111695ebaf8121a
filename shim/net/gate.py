"""Keeps outside requests from a source container until it has been captured.

While the container starts, only the ports that it serves are closed. Peers reach all its other
ports, and the gate notes whether any has sent more than a scrape. From when it is ready, every
port is closed.
"""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.lifecycle.plan import LivenessProbes
from warmpod.linux import processes
from warmpod.shim.net import mesh, nft, responder
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.responder import Responder
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

# A container that is idle for this long is taken to wait for a caller.
_IDLE_SECONDS = 1.5
_LOOK_EVERY = 0.25
# By number, because nftables looks their names up in /etc/protocols, which a node may lack.
_ICMP, _TCP, _UDP, _ICMP6 = 1, 6, 17, 58
# nftables 1.0.6 takes a port in a redirect only after a match on the protocol.
_REDIRECT = (
    f"meta iiftype != loopback fib daddr type local meta l4proto {_TCP}"
    " redirect to tcp dport map @probed"
)


# What a scrape begins with, after a TCP header without options or with timestamps.
_SCRAPES = "\n".join(
    f"tcp doff {n} @th,{32 * n},96 0x{b'GET /metrics'.hex()} accept" for n in (5, 8)
)


def node_addresses(addresses: tuple[str, ...]) -> list[str]:
    """Those from which the node reaches a pod's. Call it in the node's namespace."""
    found: list[str] = []
    for address in addresses:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        # Connecting a datagram socket chooses the source address, and sends nothing.
        with socket.socket(family, socket.SOCK_DGRAM) as line:
            if not line.connect_ex((address, 1)):
                found += line.getsockname()[0], mesh.PROBE_SOURCES[family]
    return found


class Gate:
    """Packets are dropped, not refused, so that a client's retry gets through once it opens."""

    def __init__(
        self,
        pod: PodNetwork,
        liveness: LivenessProbes,
        addresses: tuple[str, ...],
        on_hook: Callable[[], None],
        init: int,
    ) -> None:
        """`on_hook` is called when a lifecycle hook of the kubelet's starts to wait at the gate."""
        self._pod, self._liveness, self._node = pod, liveness, node_addresses(addresses)
        self._responder = Responder(liveness, addresses[0], on_hook)
        calls = (*liveness.probes, *liveness.pre_stop)
        self._served = {call.port for call in calls} | {*liveness.served_ports, mesh.TUNNEL}
        self._table = nft.Table(pod.namespace)
        self._redirected: set[int] = set()
        self._suspected: set[int] = set()
        self._next_look = 0.0
        self._idle = processes.IdleTimer(init, _IDLE_SECONDS)

    def __enter__(self) -> "Gate":
        return self

    def __exit__(self, *_: object) -> None:
        # The table stays meanwhile: it translates the connections that were held.
        self._pod.run(self._responder.finish())
        self._table.close()

    @contextmanager
    def closed(self) -> Iterator[None]:
        ours = f"{responder.PORTS.start}-{responder.PORTS.stop - 1}"
        # Connections that other containers opened earlier are unknown to conntrack, and go on.
        not_inbound = f"tcp dport != {nft.ports(self._pod.tcp_listeners())} tcp flags & syn == 0"
        # These are redirected once they listen. Until then a hook must fail at once, and not hang.
        hooked = nft.ports({hook.port for hook in self._liveness.pre_stop})
        # Without the pod's spec, the kubelet may probe any port.
        served = "1-65535" if self._liveness.any_path else nft.ports(self._served)
        # Such a pod gets users' traffic already. Without warmpod they would be refused, too.
        refusal = f"meta l4proto {_TCP} reject with tcp reset" * self._liveness.is_exposed
        ports = "type inet_service; flags dynamic; size 65535;"
        self._table.create(f"""
            map probed {{ type inet_service : inet_service; }}
            set opened {{ {ports} }}
            set entered {{ {ports} }}
            set received {{ {ports} }}
            set knocked {{ {ports} timeout 10s; }}
            map suspected {{ type inet_service : inet_service; }}
            chain callers {{
                type filter hook prerouting priority -120
                meta iiftype loopback accept
                {self._from_kubelet()}
                tcp flags & (syn | ack) == syn update @knocked {{ tcp dport }}
            }}
            chain probes {{
                type nat hook prerouting priority -110
                tcp flags & (syn | ack) != syn accept
                {_REDIRECT}
                {self._from_kubelet()}
                {_REDIRECT.replace("@probed", "@suspected")}
            }}
            chain covered {{
                type nat hook prerouting priority -115
            }}
            chain peers {{
                meta l4proto {_UDP} add @received {{ th dport }} accept
                tcp dport != {served} ct original proto-dst != {served} accept
                {refusal}
            }}
            chain arrivals {{
                type filter hook input priority -5
                meta iiftype loopback accept
                ct direction reply accept
                tcp dport {ours} accept
                tcp flags & (syn | ack) == syn add @opened {{ tcp dport }}
                tcp dport != @opened accept
                {_SCRAPES}
                tcp flags & psh == psh add @entered {{ ct original proto-dst }}
            }}
            chain input {{
                type filter hook input priority -10
                meta mark {responder.RELAYED} drop
                meta iiftype loopback accept
                meta l4proto {{ {_ICMP}, {_ICMP6} }} accept
                ct direction reply accept
                ct status dnat tcp dport {ours} accept
                {not_inbound} accept
                jump peers
                tcp dport {hooked} reject with tcp reset
                drop
            }}""")
        try:
            self._redirect_probes()
            yield
        finally:
            name = self._table.name
            chains = (f"flush chain {name} {chain}" for chain in ("input", "callers", "arrivals"))
            self._table.run(
                "\n".join((f"flush map {name} probed", f"flush map {name} suspected", *chains))
            )
            self._pod.run(self._responder.open())

    def cover(self) -> None:
        """From now on every port is closed, and the probes that could kill a container all pass."""
        name = self._table.name
        self._table.run(f"flush chain {name} peers")
        self._redirect_probes()
        self._pod.run(self._responder.cover())
        # Ahead of the gate of any other container in the pod, whose responder would ask this one.
        self._table.run(f"add rule {name} covered tcp flags & (syn | ack) == syn {_REDIRECT}")

    def tend(self) -> list[Finding]:
        """Call often while the container starts."""
        self._redirect_probes()
        if time.monotonic() < self._next_look:
            return []
        self._next_look = time.monotonic() + _LOOK_EVERY
        self._require_no_waiting_peer()
        return self.findings()

    def findings(self) -> list[Finding]:
        ports = self._table.ports("entered") | (
            self._table.ports("received") & self._pod.udp_listeners()
        )
        what = "A peer reached port {} before the container was ready."
        return [finding("inbound-traffic", what.format(port)) for port in sorted(ports)]

    def _from_kubelet(self) -> str:
        return "\n".join(f"{nft.family(address)} saddr {address} accept" for address in self._node)

    def _redirect_probes(self) -> None:
        """Only once a port listens: until then a TCP probe must fail."""
        listening = self._pod.tcp_listeners() - set(responder.PORTS)
        calls = (*self._liveness.probes, *self._liveness.pre_stop)
        probed = listening if self._liveness.any_path else {call.port for call in calls}
        for port in sorted((listening & probed) - self._redirected):
            ours = self._pod.run(self._responder.answer_for(port))
            self._table.run(f"add element {self._table.name} probed {{ {port} : {ours} }}")
            self._redirected.add(port)

    def _require_no_waiting_peer(self) -> None:
        """A caller on a closed port may be an early user, unless the container just waits."""
        listening = self._pod.tcp_listeners() - set(responder.PORTS)
        closed = (self._served | self._redirected) & listening
        # A caller in the tunnel cannot be waiting for a container that does not listen yet.
        if not closed or listening <= mesh.PORTS:
            self._idle.restart()
        elif self._idle.seconds() > _IDLE_SECONDS:
            # Only the responder can tell a peer from a scrape or a scan.
            for port in (
                (closed & self._table.ports("knocked")) - self._redirected - self._suspected
            ):
                ours = self._pod.run(self._responder.answer_for(port))
                self._table.run(f"add element {self._table.name} suspected {{ {port} : {ours} }}")
                self._suspected.add(port)
            if ports := closed & self._pod.run(self._responder.awaited(self._node)):
                detail = (
                    f"a peer is waiting for port {min(ports)}, and the unready container is idle"
                )
                raise SnapshotError(Reason.START_NEEDS_TRAFFIC, detail)
