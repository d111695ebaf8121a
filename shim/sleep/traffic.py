"""When a container was last used, and which of its connections have a request in flight."""

import socket
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from warmpod.api.probes import Protocol
from warmpod.lifecycle.plan import Sleep
from warmpod.shim.net.packets import FIN, RST, Packet
from warmpod.shim.net.responder import PROBE_AGENT, Get
from warmpod.shim.sleep.exchanges import Exchanges, beginning_with

_MAX_CONNECTIONS, _MAX_SCRAPED = 1 << 16, 8
_SPACE = 1 << 32
# A probe's connection lasts no longer than this, beyond its timeout.
_BRIEF = 1


class Key(NamedTuple):
    client: bytes
    client_port: int
    port: int


class Routine(NamedTuple):
    """A probe or a scrape, which is answered in a sleeping container's place."""

    path: str
    size: int
    is_scrape: bool


@dataclass
class Connection:
    key: Key
    seen_at: float
    used_at: float = 0
    # Until then, what it carries is taken for a probe.
    excused_until: float = 0
    exchanges: Exchanges | None = None
    routine: Routine | None = None
    # The next sequence number from the client, and from the server.
    expected: list[int | None] = field(default_factory=lambda: [None, None])
    has_ended: list[bool] = field(default_factory=lambda: [False, False])
    # Whether some of its packets may have been missed since its last request began.
    is_doubtful: bool = False
    # It leads to the probe responder, or both of its ends are the container's.
    is_ignored: bool = False

    @property
    def is_busy(self) -> bool:
        is_open = bool(self.exchanges and self.exchanges.is_open)
        return not self.is_ignored and (is_open or self.is_doubtful)

    def has_seen(self, packet: Packet) -> bool:
        return not self._new(packet, 0)[0]

    def take(self, packet: Packet, side: int) -> tuple[bytes, int]:
        """The packet's new bytes, and how many before them were not seen."""
        data, skipped = self._new(packet, side)
        if data:
            self.expected[side] = (packet.sequence + len(packet.payload)) % _SPACE
        return data, skipped

    def _new(self, packet: Packet, side: int) -> tuple[bytes, int]:
        if (expected := self.expected[side]) is None:
            return packet.payload, 0
        ahead = (packet.sequence - expected + _SPACE // 2) % _SPACE - _SPACE // 2
        return packet.payload[max(0, -ahead) :], max(0, ahead)


class Traffic:
    """`own` are the pod's addresses, and `node` are those from which the kubelet probes it."""

    def __init__(
        self, sleep: Sleep, own: Collection[bytes], node: Collection[bytes], now: float
    ) -> None:
        self._sleep, self._own, self.node = sleep, own, node
        self.ports: Collection[int] = ()
        self.connections: dict[Key, Connection] = {}
        # The ports and paths of the latest scrapes.
        self.scraped: dict[tuple[int, str], None] = {}
        # Apart from the open connections, which have times of their own.
        self.used_at = now
        # A probe's command is running, and may call the server from inside the pod.
        self.probing_until = 0.0
        self._hidden = _HiddenProbes(sleep, now)

    def is_local(self, address: bytes) -> bool:
        return address in self._own or address[:1] + address[4:] == b"\x7f" or address == _LOOPBACK

    def inbound(self, packet: Packet, now: float) -> Connection | None:
        """The connection of a client's packet. None for any other packet."""
        key = Key(packet.source, packet.source_port, packet.target_port)
        known, is_served = self.connections.get(key), packet.target_port in self.ports
        if not self.is_local(packet.target):
            return None
        if packet.is_opening and (is_served or not self.ports):
            if known and known.expected[0] == (packet.sequence + 1) % _SPACE:
                return known
            return self._opened(key, packet, now)
        if known is None and is_served and packet.payload:
            known = self._add(Connection(key, now))
        return known

    def note(self, packet: Packet, now: float) -> None:
        if connection := self.inbound(packet, now):
            self.note_inbound(connection, packet, now)
        elif connection := self.connections.get(
            Key(packet.target, packet.target_port, packet.source_port)
        ):
            self._note(connection, packet, 1, now)

    def note_inbound(self, connection: Connection, packet: Packet, now: float) -> None:
        self._note(connection, packet, 0, now)

    def routine(self, data: bytes) -> Routine | None:
        """Only if `data` is one whole request."""
        is_whole = data.find(b"\r\n\r\n") == len(data) - 4
        if not (data.startswith(b"GET ") and is_whole and (request := Get.parse(data))):
            return None
        is_scrape, probes = request.is_scrape(self._sleep.metrics_path), self._sleep.probes
        if is_scrape or any(request.is_call(probe, probe.port, PROBE_AGENT) for probe in probes):
            return Routine(request.path, len(data), is_scrape)
        return None

    def doubt_all(self, now: float) -> None:
        self.used_at = now
        for connection in self.connections.values():
            connection.is_doubtful = True

    def last_used(self) -> float:
        counted = (each.used_at for each in self.connections.values() if not each.is_ignored)
        return max(self.used_at, max(counted, default=0))

    def is_busy(self, key: Key) -> bool:
        """For a connection that the container holds. One that is not known is older than we are."""
        return key not in self.connections or self.connections[key].is_busy

    def forget(self, key: Key) -> None:
        if (gone := self.connections.pop(key, None)) and not gone.is_ignored:
            self.used_at = max(self.used_at, gone.used_at)

    def _opened(self, key: Key, packet: Packet, now: float) -> Connection:
        self.forget(key)
        made = Connection(key, now, expected=[(packet.sequence + 1) % _SPACE, None])
        is_command = now < self.probing_until and self.is_local(packet.source)
        if is_command or (packet.source in self.node and self._hidden.takes(key.port, now)):
            made.excused_until = now + self._hidden.longest + _BRIEF
        return self._add(made)

    def _add(self, connection: Connection) -> Connection:
        if len(self.connections) >= _MAX_CONNECTIONS:
            self.forget(next(iter(self.connections)))
        self.connections[connection.key] = connection
        return connection

    def _note(self, connection: Connection, packet: Packet, side: int, now: float) -> None:
        data, skipped = connection.take(packet, side)
        connection.seen_at = now
        if data and not connection.is_ignored:
            self._carry(connection, data, skipped, side, now)
        connection.has_ended[side] |= bool(packet.flags & (FIN | RST))
        # After a client's reset, the connection may still be waiting to be accepted.
        if connection.has_ended[1] and (connection.has_ended[0] or packet.flags & RST):
            self.forget(connection.key)

    def _carry(self, on: Connection, data: bytes, skipped: int, side: int, now: float) -> None:
        if on.exchanges is None and side:
            return
        current = on.exchanges = on.exchanges or beginning_with(data)
        was_open = current.is_open
        if not side:
            on.routine = None if was_open else self.routine(data)
            on.is_doubtful = on.is_doubtful and was_open
            if on.routine and on.routine.is_scrape:
                self._note_scrape(on.key.port, on.routine.path)
        (current.from_server if side else current.from_client)(data, skipped)
        if (was_open or current.is_open) and not on.routine and now >= on.excused_until:
            on.used_at = now

    def _note_scrape(self, port: int, path: str) -> None:
        self.scraped[port, path] = None
        if len(self.scraped) > _MAX_SCRAPED:
            del self.scraped[next(iter(self.scraped))]


_LOOPBACK = socket.inet_pton(socket.AF_INET6, "::1")


class _HiddenProbes:
    """HTTPS and gRPC probes look like requests. So as many as the kubelet sends are not counted."""

    def __init__(self, sleep: Sleep, now: float) -> None:
        self._rates: dict[int, float] = {}
        for probe, period in zip(sleep.probes, sleep.periods, strict=True):
            if probe.protocol in (Protocol.HTTPS, Protocol.GRPC):
                self._rates[probe.port] = self._rates.get(probe.port, 0) + 1.05 / period
        self.longest = max((probe.timeout for probe in sleep.probes), default=0)
        self._most = 2.0 * len(sleep.probes)
        self._credit = dict.fromkeys(self._rates, (self._most, now))

    def takes(self, port: int, now: float) -> bool:
        if port not in self._rates:
            return False
        before, since = self._credit[port]
        credit = min(self._most, before + (now - since) * self._rates[port])
        self._credit[port] = credit - (credit >= 1), now
        return credit >= 1
