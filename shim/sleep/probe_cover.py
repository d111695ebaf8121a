"""Answers the kubelet's network probes while a container sleeps or wakes.

A probe may call CUDA, or wait behind a request that does. It would then fail, or wake the container
each time. Other clients on the node must reach the container itself, and only the kubelet's socket
tells a probe from them. So nftables drops each first packet from the node to a probed port, and it
is sent again with a mark that says where it goes. All of this runs on the pod's loop.
"""

import asyncio
import ipaddress
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from warmpod.api.probes import Probe
from warmpod.lifecycle.plan import LivenessProbes
from warmpod.linux import processes, procfs, socket_tables, syscalls
from warmpod.shim.net import nft, packets
from warmpod.shim.net.responder import Responder
from warmpod.shim.sleep.traffic import End

_KUBELETS = ("kubelet", "kubelite", "k3s")
# Only the kubelet's probes close their connections this way.
_PROBE_LINGER = struct.pack("ii", 1, 1)
_TO_CONTAINER, _TO_RESPONDER = packets.RESENT
_AT_ONCE = 100
# The event loop keeps no task alive.
_winding_up: set[asyncio.Task[None]] = set()


class ProbeCover:
    def __init__(self, probes: tuple[Probe, ...], addresses: tuple[str, ...], node: list[str]):
        self._ports = {probe.port for probe in probes}
        self._addresses, self._node = addresses, node
        self._responder = Responder(LivenessProbes(probes, any_path=True), addresses[0])
        self._kubelets: list[int] = []
        self._open: tuple[nft.Table, packets.Tap] | None = None
        self.probers: set[End] = set()

    async def begin(self, namespace: str) -> None:
        await self._responder.cover()
        self._kubelets = _kubelets()
        rules = []
        for port in self._ports:
            ours = await self._responder.answer_for(port)
            for address in self._addresses:
                host = f"[{address}]" if ":" in address else address
                rules.append(
                    f"meta mark {_TO_RESPONDER} tcp dport {port}"
                    f" dnat {nft.family(address)} to {host}:{ours}"
                )
        opening = f"tcp flags & (syn | ack) == syn tcp dport {nft.ports(self._ports)}"
        drops = [f"{nft.family(address)} saddr {address} {opening} drop" for address in self._node]
        table = nft.Table(namespace, f"_{time.monotonic_ns()}")
        tap = packets.Tap(packets.OPENINGS)
        self._open = table, tap
        asyncio.get_running_loop().add_reader(tap, self._send_on, tap)
        lines = "\n".join
        table.create(f"""
            chain hold {{
                type filter hook prerouting priority -310
                meta iiftype loopback accept
                {lines(drops)}
            }}
            chain probes {{
                type nat hook output priority -110
                {lines(rules)}
            }}""")

    async def end(self) -> None:
        if self._open:
            table, tap = self._open
            # It is not there if `begin` has failed.
            if f"table {table.name}" in table.run("list tables"):
                table.run(f"flush chain {table.name} hold")
            self._send_on(tap)
            asyncio.get_running_loop().remove_reader(tap)
        task = asyncio.create_task(self._wind_up())
        _winding_up.add(task)
        task.add_done_callback(_winding_up.discard)

    async def _wind_up(self) -> None:
        """The table translates the probes that are still being answered."""
        await self._responder.open()
        await self._responder.finish()
        for each in self._open or ():
            await asyncio.to_thread(each.close)

    def _send_on(self, tap: packets.Tap) -> None:
        for packet in tap.waiting(_AT_ONCE):
            is_from_node = str(ipaddress.ip_address(packet.source)) in self._node
            if is_from_node and packet.target_port in self._ports:
                caller = packet.source, packet.source_port
                if not (self._kubelets and all(map(procfs.is_alive, self._kubelets))):
                    self._kubelets = _kubelets()
                # Not by its source address, which an ambient mesh has changed on the way.
                call = packet.source_port, (packet.target, packet.target_port)
                if call in probes_of(self._kubelets):
                    self.probers.add(caller)
                    tap.send_again(packet, _TO_RESPONDER)
                else:
                    self.probers.discard(caller)
                    tap.send_again(packet, _TO_CONTAINER)


def _kubelets() -> list[int]:
    return [pid for pid, name in processes.on_node().items() if name.startswith(_KUBELETS)]


def probes_of(pids: Collection[int]) -> Iterator[tuple[int, End]]:
    """The source port and the target of each probe that these processes are sending."""
    for pid in pids:
        for fd, path in procfs.descriptors(pid).items():
            # The descriptor may have been closed, or its number used again for a file.
            with suppress(OSError):
                if path.startswith("socket:") and (call := _probe_at(pid, fd)):
                    yield call


def _probe_at(pid: int, fd: int) -> tuple[int, End] | None:
    copy = syscalls.take_descriptor(pid, fd)
    try:
        line = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with line:
        is_probe = line.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8) == _PROBE_LINGER
        if not is_probe or line.family not in (socket.AF_INET, socket.AF_INET6):
            return None
        address, port = socket_tables.far_end(line)
        return line.getsockname()[1], (address.packed, port)
