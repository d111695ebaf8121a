"""Keeps outside requests from a source container until it has been captured."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.lifecycle.plan import LivenessProbes
from warmpod.shim.net import nft, responder
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.responder import Responder

# How long a peer may knock on an undeclared port before the start is taken to depend on it.
PATIENCE = 30
# By number, because nftables looks their names up in /etc/protocols, which a node may lack.
_ICMP, _TCP, _UDP, _ICMP6 = 1, 6, 17, 58


class Gate:
    """Packets are dropped, not refused, so that a client's retry gets through once it opens."""

    def __init__(
        self, pod: PodNetwork, liveness: LivenessProbes, address: str, on_hook: Callable[[], None]
    ) -> None:
        """`on_hook` is called when a lifecycle hook of the kubelet's starts to wait at the gate."""
        self._pod, self._liveness = pod, liveness
        self._responder = Responder(liveness, address, on_hook)
        self._table = nft.Table(pod.namespace)
        self._redirected: set[int] = set()
        self._knocked_since: dict[int, float] = {}
        self._next_look = 0.0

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
        # nftables 1.0.6 takes a port in a redirect only after a match on the protocol.
        local = f"meta iiftype != loopback fib daddr type local meta l4proto {_TCP}"
        # These are redirected once they listen. Until then a hook must fail at once, and not hang.
        hooked = nft.ports({hook.port for hook in self._liveness.pre_stop})
        self._table.create(f"""
            map probed {{ type inet_service : inet_service; }}
            set knocked {{ type inet_service; flags dynamic; size 65535; }}
            chain probes {{
                type nat hook prerouting priority -110
                tcp flags & (syn | ack) != syn accept
                {local} redirect to tcp dport map @probed
            }}
            chain input {{
                type filter hook input priority -10
                meta iiftype loopback accept
                meta l4proto {{ {_ICMP}, {_ICMP6} }} accept
                ct direction reply accept
                ct status dnat tcp dport {ours} accept
                {not_inbound} accept
                meta l4proto {{ {_TCP}, {_UDP} }} add @knocked {{ th dport }}
                tcp dport {hooked} reject with tcp reset
                drop
            }}""")
        try:
            self.tend()
            yield
        finally:
            name = self._table.name
            self._table.run(f"flush map {name} probed\nflush chain {name} input")
            self._pod.run(self._responder.open())

    def cover(self) -> None:
        """From now on the probes that could kill the container all pass."""
        self._redirect_probes()
        self._pod.run(self._responder.cover())

    def tend(self) -> None:
        """Call often while the container starts."""
        self._redirect_probes()
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + 1
            self._require_no_waiting_peer()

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
        listing = self._table.run(f"list set {self._table.name} knocked")
        knocked = set(map(int, re.findall(r"\d+", listing.partition("elements")[2])))
        listening = self._pod.tcp_listeners() | self._pod.udp_listeners()
        for port in (knocked & listening) - set(self._liveness.declared_ports) - self._redirected:
            if time.monotonic() - self._knocked_since.setdefault(port, time.monotonic()) > PATIENCE:
                raise SnapshotError(
                    Reason.START_NEEDS_TRAFFIC,
                    f"a peer has waited {PATIENCE} s for port {port} of the unready container",
                )
