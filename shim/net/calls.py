"""Records the calls that a container makes to other hosts and containers while it starts.

nftables counts each call's bytes. A tap copies the first packet of each HTTP message and TLS
handshake. If the tap misses one, that call is judged by its bytes alone.
"""

import asyncio
import ipaddress
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.lifecycle.plan import Container
from warmpod.linux import cgroups, processes, syscalls
from warmpod.shim.net import mesh, nft, packets, peers, prober
from warmpod.shim.net.peers import Heard, PeerCall
from warmpod.shim.net.pod_network import PodNetwork

MAX_CALLS = 65535
_TCP, _UDP, _DNS = 6, 17, 53
# nftables needs a cgroup's depth, which older kernels count from the root of all namespaces.
_DEPTHS = range(1, 13)
_ADDRESS_TYPES = {"ip": "ipv4_addr", "ip6": "ipv6_addr"}
_ELEMENT = re.compile(
    r"([0-9a-f:.]+) \. (\w+) \. (\d+) \. (\d+)(?: counter packets \d+ bytes (\d+))?"
)
_PACKETS_AT_ONCE = 1000


class Calls:
    """Made before the container starts."""

    def __init__(self, pod: PodNetwork, container: Container, init: int) -> None:
        self._pod, self._container, self._init = pod, container, init
        # By the caller's port, which stays the same when a mesh redirects the call.
        self._heard: defaultdict[int, Heard] = defaultdict(Heard)
        self._table = nft.Table(pod.namespace, "calls")
        self._is_exact = not container.has_company
        # Without cgroup v2 or the kernel's socket match, the other containers' calls count too.
        if container.has_company and (cgroup := cgroups.unified(init, container.id)):
            with suppress(SnapshotError):
                self._create(f'socket cgroupv2 level {n} "{cgroup}" goto own' for n in _DEPTHS)
                self._is_exact = True
        if not (container.has_company and self._is_exact):
            self._create(iter(["goto own"]))
        with syscalls.inside("net", pod.namespace):
            self._tap = packets.Tap(packets.beginning_with(peers.OPENINGS))
        self._is_open = True
        pod.run(self._listen())

    def _create(self, own: Iterator[str]) -> None:
        sets, out, back = [], [], []
        for family, kind in _ADDRESS_TYPES.items():
            about = f"{kind} . inet_proto . inet_service . inet_service"
            for name in ("calls", "sent", "received"):
                sets.append(
                    f"set {name}_{family} {{ type {about}; flags dynamic; size {MAX_CALLS}; }}"
                )
            to = f"{family} daddr . meta l4proto . th dport . th sport"
            fro = f"{family} saddr . meta l4proto . th sport . th dport"
            count = f"{to} @calls_{family} add @sent_{family} {{ {to} counter }}"
            out += [
                f"tcp flags & (syn | ack) == syn add @calls_{family} {{ {to} }}",
                f"meta l4proto {_UDP} ct direction original add @calls_{family} {{ {to} }}",
                f"meta l4proto {_UDP} {count}",
                f"tcp flags & psh == psh {count}",
            ]
            back.append(f"{fro} @calls_{family} add @received_{family} {{ {fro} counter }}")
        inside = "meta oiftype loopback add @served { th sport }"
        lines = "\n".join
        # The priority is after conntrack, and before a mesh changes the address.
        self._table.create(f"""
            {lines(sets)}
            set served {{ type inet_service; flags dynamic; size {MAX_CALLS}; }}
            chain own {{
                {inside if self._container.has_company else "meta oiftype loopback accept"}
                {lines(out)}
            }}
            chain output {{
                type filter hook output priority -140
                meta mark {prober.MARK} accept
                meta mark & 0xfff == {mesh.MARK} accept
                meta l4proto != {{ {_TCP}, {_UDP} }} accept
                th dport {_DNS} accept
                {lines(own)}
            }}
            chain input {{
                type filter hook input priority 110
                {lines(back)}
            }}""")

    async def _listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._tap, self._read)

    def _read(self) -> bool:
        waiting = list(self._tap.waiting(_PACKETS_AT_ONCE))
        for packet in waiting:
            is_reply = packet.payload.startswith(b"HTTP/")
            self._heard[packet.target_port if is_reply else packet.source_port].add(packet.payload)
        return len(waiting) == _PACKETS_AT_ONCE

    async def _catch_up(self, is_last: bool = False) -> None:
        while self._read():
            pass
        if is_last:
            asyncio.get_running_loop().remove_reader(self._tap)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._pod.run(self._catch_up(is_last=True))
            self._tap.close()
            self._table.close()

    def so_far(self) -> list[PeerCall]:
        self._pod.run(self._catch_up())
        own = set(map(ipaddress.ip_address, self._container.addresses))
        served, calls = self._served(), []
        for family in _ADDRESS_TYPES:
            made, sent, received = (
                self._set(f"{n}_{family}") for n in ("calls", "sent", "received")
            )
            if len(made) >= MAX_CALLS:
                detail = f"the container made more than {MAX_CALLS - 1} calls while it started"
                raise SnapshotError(Reason.UNSUPPORTED, detail)
            for key in made:
                host, protocol, port, source = key
                address = ipaddress.ip_address(host)
                if not (int(port) in served and (address.is_loopback or address in own)):
                    ends = address, int(port), int(source), protocol in ("udp", str(_UDP))
                    heard = self._heard.get(int(source), Heard())
                    calls.append(PeerCall(*ends, sent.get(key, 0), received.get(key, 0), heard))
        return calls

    def _served(self) -> set[int]:
        """The ports on which the container has answered itself."""
        held = self._pod.ports_of(processes.socket_inodes(processes.tree(self._init)))
        return held | self._table.ports("served") if self._is_exact else held

    def _set(self, name: str) -> dict[tuple[str, ...], int]:
        listing = self._table.run(f"list set {self._table.name} {name}").partition("elements")[2]
        return {tuple(key): int(size or 0) for *key, size in _ELEMENT.findall(listing)}
