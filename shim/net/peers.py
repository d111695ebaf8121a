"""Judges what start-up did on the network.

A download is the same for every pod, and telemetry changes nothing. Any other call may have been a
login or a registration, which holds for the pod that made it alone.
"""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warmpod.linux.socket_tables import IpAddress
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

# The first two bytes of an HTTP/1 message, of HTTP/2's preface, and of a TLS handshake.
OPENINGS = (b"GE", b"HE", b"PO", b"PU", b"PA", b"DE", b"HT", b"PR", b"\x16\x03")
# A peer that sent this much, and this many times what it got, served a download.
LEAST_DOWNLOAD, _LEAST_RATIO = 256 << 10, 8
# OTLP, Zipkin, Jaeger, Datadog, syslog, Fluentd and GELF.
_TELEMETRY_PORTS = (4317, 4318, 9411, 14250, 14268, 8126, 514, 24224, 12201)
# Jaeger, X-Ray and StatsD. NTP changes as little.
_TELEMETRY_UDP_PORTS = (*_TELEMETRY_PORTS, 6831, 6832, 2000, 8125, 9125, 123)
_TELEMETRY_PATH = re.compile(
    rb"(/v1/(traces|metrics|logs)|/api/\d+/(envelope|store)|/api/v2/spans)/?"
)
_REQUEST = re.compile(rb"(GET|HEAD|POST|PUT|PATCH|DELETE) ([^ ?]*)[^ ]* HTTP/1")
# What servers of files say, and those of APIs do not.
_FILE_HEADER = re.compile(
    rb"\r\n(last-modified:|content-disposition: *attachment|content-type: *\w+/octet-stream)",
    re.IGNORECASE,
)
# A TLS client that names one of these in its ALPN extension will speak HTTP.
_HTTP_OFFER = re.compile(rb"\x08http/1\.1|\x02h2")
_WEB_PORTS = (80, 443)
# Clouds hand out credentials here. Their clients renew those by the wall clock.
_METADATA = (
    *("169.254.169.254", "169.254.169.252", "169.254.170.2", "169.254.170.23"),
    *("fd00:ec2::254", "fd00:ec2::23"),
)
# By IP version: how much of its address a pod shares with its cluster's other pods and Services.
_CLUSTER_PREFIX = {4: 16, 6: 48}


@dataclass
class Heard:
    """What the first packets of a connection's messages showed."""

    is_http: bool = False
    is_upgraded: bool = False
    has_file: bool = False
    # Requests other than those for telemetry.
    reads: bool = False
    writes: bool = False
    has_telemetry: bool = False

    def add(self, payload: bytes) -> None:
        if request := _REQUEST.match(payload):
            self.is_http = True
            path = request[2]
            if any(_TELEMETRY_PATH.fullmatch(path, at.start()) for at in re.finditer(b"/", path)):
                self.has_telemetry = True
            elif request[1] in (b"GET", b"HEAD"):
                self.reads = True
            else:
                self.writes = True
        elif payload.startswith(b"HTTP/1"):
            head, status = payload.partition(b"\r\n\r\n")[0], payload[9:12]
            self.is_upgraded |= status == b"101"
            self.has_file |= status in (b"200", b"206", b"304") and bool(_FILE_HEADER.search(head))
        elif payload.startswith(b"\x16\x03"):
            self.is_http |= payload[5:6] == b"\x01" and bool(_HTTP_OFFER.search(payload))
        else:
            self.is_http |= payload.startswith(b"PRI * HTTP/2")


class PeerCall(NamedTuple):
    """One connection, or the datagrams between two ports. Sizes include the packets' headers."""

    address: IpAddress
    port: int
    own_port: int
    is_udp: bool
    sent: int
    received: int
    heard: Heard

    @property
    def is_telemetry(self) -> bool:
        is_only_that = self.heard.has_telemetry and not (self.heard.reads or self.heard.writes)
        return is_only_that or self.port in (
            _TELEMETRY_UDP_PORTS if self.is_udp else _TELEMETRY_PORTS
        )


class Outbound(NamedTuple):
    """An open connection that the container made, and whose other end it does not hold."""

    holder: str
    address: IpAddress
    port: int
    own_port: int


class PeerVerdict(NamedTuple):
    findings: list[Finding]
    # The peers from which start-up took anything.
    fetched: tuple[str, ...]


def judge(calls: Iterable[PeerCall], nearby: Iterable[str]) -> PeerVerdict:
    """`nearby` are addresses in the cluster, which need not be private ones."""
    known = map(ipaddress.ip_address, nearby)
    cluster = [ipaddress.ip_network((a, _CLUSTER_PREFIX[a.version]), strict=False) for a in known]
    by_peer: defaultdict[tuple[IpAddress, int], list[PeerCall]] = defaultdict(list)
    for call in calls:
        if _has_data(call) and not call.is_telemetry:
            by_peer[call.address, call.port].append(call)
    findings = []
    for (address, port), made in by_peer.items():
        is_public = address.is_global and not any(address in net for net in cluster)
        if not (_is_download(made) or _only_reads(made, is_public)):
            findings.append(finding("peer-call", f"start-up called {_named(address, port)}."))
    fetched = (peer for peer, made in by_peer.items() if any(call.received for call in made))
    return PeerVerdict(findings, tuple(_named(*peer) for peer in fetched))


def still_open(connections: Iterable[Outbound], calls: Iterable[PeerCall]) -> Iterator[Finding]:
    """HTTP servers close idle connections, so their clients look before they reuse one."""
    by_port = {(call.own_port, call.port): call for call in calls if not call.is_udp}
    for holder, address, port, own_port in connections:
        call = by_port.get((own_port, port))
        is_http = call.heard.is_http and not call.heard.is_upgraded if call else port in _WEB_PORTS
        if not (is_http or port in _TELEMETRY_PORTS):
            what = f"{holder} has a connection open to {_named(address, port)}."
            yield finding("outside-connection", what)


def _has_data(call: PeerCall) -> bool:
    """A wait for a port to open sends nothing, and gets only a few packets' headers."""
    return bool(call.sent) or call.received > 400


def _is_download(calls: list[PeerCall]) -> bool:
    sent, received = sum(call.sent for call in calls), sum(call.received for call in calls)
    is_large = received >= max(LEAST_DOWNLOAD, _LEAST_RATIO * sent)
    has_file = any(call.heard.has_file for call in calls)
    return (is_large or has_file) and not any(call.heard.writes for call in calls)


def _only_reads(calls: list[PeerCall], is_public: bool) -> bool:
    """As far as can be seen of HTTPS. A host on the internet cannot call a pod back."""
    if str(calls[0].address) in _METADATA:
        return True
    is_web = all(call.heard.is_http or call.port in _WEB_PORTS for call in calls)
    return is_public and is_web and not any(call.heard.writes for call in calls)


def _named(address: IpAddress, port: int) -> str:
    return f"another container's port {port}" if address.is_loopback else f"{address} port {port}"
