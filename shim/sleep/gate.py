"""Watches a container's traffic, and holds its requests back from falling asleep to waking.

While it is awake there is only a tap. Otherwise nftables drops the packets that could complete a
request, and the tap's copies of them are sent again when they may pass. So every connection stays
the container's own, with its client's address. Everything here runs on the pod's loop.
"""

import asyncio
import select
import time
from collections.abc import Callable
from enum import Enum, auto

from warmpod.lifecycle.plan import LivenessProbes, Sleep
from warmpod.shim.net import nft, prober
from warmpod.shim.net.packets import PASSED, PROBE, RST, Packet, Tap
from warmpod.shim.net.responder import Responder
from warmpod.shim.sleep import routines, sockets
from warmpod.shim.sleep.routines import Metrics, Routines
from warmpod.shim.sleep.sockets import Kubelet, Sockets
from warmpod.shim.sleep.traffic import Connection, Key, Traffic

# While it is awake, packets are read in batches this far apart.
_BATCH_PAUSE, _BATCH = 0.02, 20_000
# Beyond this many bytes, clients must send their packets again themselves.
_MAX_HELD = 16 << 20
# A connection that the container does not hold is forgotten after this long.
_STALE = 10


class _Mode(Enum):
    OPEN = auto()
    # Every dropped packet is sent again at once.
    PASSING = auto()
    # Only requests that are in flight go on.
    CLOSING = auto()
    # The threads are held.
    ASLEEP = auto()
    # They run, and cannot serve yet.
    WAKING = auto()


class Gate:
    def __init__(
        self,
        sleep: Sleep,
        init: int,
        addresses: tuple[str, ...],
        node: list[str],
        on_request: Callable[[], None],
    ) -> None:
        self._sleep, self._init, self._addresses, self._node = sleep, init, addresses, node
        own, nodes = (set(map(sockets.packed, some)) for some in (addresses, node))
        self.traffic = Traffic(sleep, own, nodes, time.monotonic())
        self._on_request, self._tap, self._kubelet = on_request, Tap(), Kubelet()
        self._loop, self._mode = asyncio.get_running_loop(), _Mode.OPEN
        self._held: dict[Key, dict[int, Packet]] = {}
        self._held_bytes, self._holds_while_asleep = 0, False
        self._probed: set[int] = set()
        self._metrics: Metrics = {}
        self._closed: tuple[nft.Table, Responder] | None = None
        self._asleep: tuple[Routines, Sockets, select.epoll] | None = None
        self._winding_up: set[asyncio.Task[None]] = set()
        self._listen()

    async def in_flight(self) -> str:
        """What keeps the container from sleeping now, if anything."""
        with Sockets(self._init) as own:
            return self._in_flight(own)

    async def last_used(self) -> float:
        with Sockets(self._init) as own:
            self._survey(own)
        return self.traffic.last_used()

    async def close(self, namespace: str) -> None:
        self._metrics = await routines.read_metrics(list(self.traffic.scraped), self._addresses[0])
        ports, probes = nft.ports(self.traffic.ports), self._sleep.probes
        self._probed = {probe.port for probe in probes if probe.port in self.traffic.ports}
        responder = Responder(
            LivenessProbes(probes, any_path=True), self._addresses[0], lambda: None
        )
        self._closed = (table := nft.Table(namespace, f"_{time.monotonic_ns()}")), responder
        await responder.cover()
        self._kubelet.find()
        ours = {port: await responder.answer_for(port) for port in self._probed}
        opening = f"tcp flags & (syn | ack) == syn tcp dport {nft.ports(self._probed)} drop"
        screens = (f"{nft.family(address)} saddr {address} {opening}" for address in self._node)
        redirects = (
            f"meta mark {PROBE} tcp dport {port} dnat {nft.family(a)} to {_in_url(a)}:{to}"
            for port, to in ours.items()
            for a in self._addresses
        )
        self._mode = _Mode.PASSING
        self._listen()
        lines = "\n".join
        table.create(f"""
            chain hold {{
                type filter hook prerouting priority -310
                meta mark {{ {prober.MARK}, {PASSED}, {PROBE} }} accept
                {lines(screens)}
                tcp dport {ports} tcp flags & psh == psh drop
            }}
            chain probes {{
                type nat hook output priority -110
                {lines(redirects)}
            }}""")
        # Whether or not the rules were there for these, they have now reached the container.
        self._drain()
        self._mode = _Mode.CLOSING

    async def fall_asleep(self, holds_requests: bool) -> bool:
        """The threads are held. False if a request got in before that.

        With `holds_requests`, the container gets none until `open`.
        """
        if self._in_flight(own := Sockets(self._init)):
            own.close()
            return False
        for key, connection in list(self.traffic.connections.items()):
            is_done = connection.exchanges or connection.has_ended[0]
            if is_done and not (key in own.inbound or key in self._held or connection.is_ignored):
                self.traffic.forget(key)
        changes = select.epoll()
        for line in (*own.others, *own.inbound.values(), *(line for _, line in own.listeners)):
            changes.register(line, select.EPOLLIN | select.EPOLLET)
        # Data that was there all along is no request.
        changes.poll(0, len(own.others) + len(own.inbound) + len(own.listeners) + 1)
        self._asleep = Routines(self.traffic, own, self._metrics, self._on_request), own, changes
        self._mode, self._holds_while_asleep = _Mode.ASLEEP, holds_requests
        self._loop.add_reader(changes.fileno(), self._on_change)
        self._reconsider()
        return True

    async def wake(self) -> None:
        """Call it before the threads run."""
        self._mode = _Mode.WAKING
        if self._asleep:
            (answering, own, changes), self._asleep = self._asleep, None
            self._loop.remove_reader(changes.fileno())
            await answering.finish()
            changes.close()
            own.close()

    async def let_pass(self) -> None:
        if self._closed:
            self._mode = _Mode.PASSING
            self._reconsider()

    async def open(self) -> None:
        """Changing rules takes a while, so call `let_pass` first."""
        if not self._closed:
            return
        (table, responder), self._closed = self._closed, None
        # It is not there if `close` has failed.
        if f"table {table.name}" in table.run("list tables"):
            table.run(f"flush chain {table.name} hold\nflush chain {table.name} probes")
        self._drain()
        self._mode = _Mode.OPEN

        async def wind_up() -> None:
            # The table translates the probes that are being answered.
            await responder.open()
            await responder.finish()
            table.close()

        self._winding_up.add(task := asyncio.create_task(wind_up()))
        task.add_done_callback(self._winding_up.discard)

    def _survey(self, own: Sockets) -> None:
        self._drain()
        if own.ports != self.traffic.ports:
            self.traffic.ports = own.ports
            self._tap.watch(own.ports)
        now = time.monotonic()
        for key, connection in list(self.traffic.connections.items()):
            connection.is_ignored |= key in own.internal
            is_held = key in own.inbound or key in own.internal or key in self._held
            if not is_held and now - connection.seen_at > _STALE:
                self.traffic.forget(key)

    def _in_flight(self, own: Sockets) -> str:
        self._survey(own)
        if own.has_unaccepted():
            return "a connection is waiting to be accepted"
        if own.has_unix_client:
            return "a client is connected to one of its Unix sockets"
        busy = [key.port for key in own.inbound if self.traffic.is_busy(key)]
        return f"a request may be in flight on port {min(busy)}" if busy else ""

    def _listen(self) -> None:
        self._loop.add_reader(self._tap.fileno(), self._on_packets)

    def _on_packets(self) -> None:
        self._drain()
        if self._asleep:
            self._asleep[0].serve()
        elif self._mode is _Mode.OPEN:
            self._loop.remove_reader(self._tap.fileno())
            self._loop.call_later(_BATCH_PAUSE, self._listen)

    def _on_change(self) -> None:
        assert self._asleep
        _, own, changes = self._asleep
        changed = {fd for fd, _ in changes.poll(0)}
        if any(line.fileno() in changed and sockets.has_data(line) for line in own.others):
            self._on_request()
        self._on_packets()

    def _drain(self) -> None:
        now = time.monotonic()
        for packet in self._tap.waiting(_BATCH):
            if self._mode is not _Mode.OPEN and (connection := self.traffic.inbound(packet, now)):
                self._screen(connection, packet)
            else:
                self.traffic.note(packet, now)
        if self._tap.has_missed_any():
            self.traffic.doubt_all(now)
            self._on_request()

    def _screen(self, connection: Connection, packet: Packet) -> None:
        key = connection.key
        if packet.is_opening and key.client in self.traffic.node and key.port in self._probed:
            connection.is_ignored = self._kubelet.is_probing_from(key.client, key.client_port)
            self._tap.send_again(packet, PROBE if connection.is_ignored else PASSED)
        if packet.payload and (key in self._held or not self._may_pass(connection, packet)):
            if self._held_bytes < _MAX_HELD:
                self._held_bytes += len(packet.payload)
                self._held.setdefault(key, {}).setdefault(packet.sequence, packet)
            return
        if packet.flags & RST:
            self._held.pop(key, None)
        if key not in self._held:
            self.traffic.note_inbound(connection, packet, time.monotonic())
        if packet.payload:
            self._tap.send_again(packet)

    def _may_pass(self, connection: Connection, packet: Packet) -> bool:
        """It also tells of a request that should wake the container."""
        key, is_asleep = connection.key, self._mode is _Mode.ASLEEP
        if self._mode is _Mode.PASSING or connection.is_ignored or connection.has_seen(packet):
            return True
        if connection.is_busy and not is_asleep:
            return True
        if not connection.is_busy and self.traffic.routine(packet.payload):
            return self._mode is not _Mode.CLOSING
        if not is_asleep and not connection.exchanges and self.traffic.is_local(key.client):
            with Sockets(self._init) as own:
                # An engine's processes may connect to each other while they free their cache.
                connection.is_ignored = own.is_client(key)
            if connection.is_ignored:
                return True
        self._on_request()
        return is_asleep and not self._holds_while_asleep

    def _reconsider(self) -> None:
        held, self._held, self._held_bytes = self._held, {}, 0
        for packets in held.values():
            for packet in packets.values():
                if connection := self.traffic.inbound(packet, time.monotonic()):
                    self._screen(connection, packet)
        if self._asleep:
            self._asleep[0].serve()


def _in_url(address: str) -> str:
    return f"[{address}]" if ":" in address else address
