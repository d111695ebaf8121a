"""What counts as use of a container that may sleep."""

import ipaddress
import os
import socket
import struct

import pytest

from warmpod.api.annotations import Depth
from warmpod.api.probes import Probe, Protocol
from warmpod.lifecycle.plan import Sleep
from warmpod.shim.net.packets import SYN, Packet
from warmpod.shim.sleep.activity import CpuMeter
from warmpod.shim.sleep.probe_cover import probes_of
from warmpod.shim.sleep.traffic import Sockets, Traffic

POD, NODE, PEER, LOOPBACK = (
    ipaddress.ip_address(text).packed for text in ("10.0.0.2", "10.0.0.1", "10.0.9.9", "127.0.0.1")
)
PROBES = (Probe(Protocol.HTTP, 8000, "/healthz"), Probe(Protocol.HTTPS, 8443, "/healthz"))
SLEEP = Sleep(after=1, depth=Depth.RAM, probes=PROBES, periods=(10, 10), metrics_path="/stats")
CLIENT, SERVER = (PEER, 40000), (POD, 8000)


def traffic(*own, has_company=False):
    sockets = Sockets({8000, 8443, 15006}, {(8000, 0), (8443, 0), *own})
    return Traffic(SLEEP, {POD}, {NODE}, has_company, lambda: sockets)


def data(source, target, payload=b"bytes", **more):
    return Packet(*source, *target, payload, len(payload), **more)


def request(line, headers=""):
    return data(CLIENT, SERVER, f"{line} HTTP/1.1\r\nHost: x\r\n{headers}\r\n".encode())


@pytest.mark.parametrize(
    ("line", "headers", "is_use"),
    [
        ("GET /healthz", "User-Agent: ELB-HealthChecker/2.0\r\n", False),
        ("HEAD /healthz", "", False),
        ("GET /metrics?name=up", "", False),
        ("GET /stats", "", False),
        ("GET /lost-in-a-mesh", "User-Agent: kube-probe/1.34\r\n", False),
        ("POST /healthz", "", True),
        ("GET /healthz/deep", "", True),
        ("GET /v1/runs/7/metrics", "", True),
        ("GET /v1/models", "User-Agent: Prometheus/3\r\n", True),
    ],
)
def test_request_and_its_reply_are_use_unless_it_is_a_probe_or_a_scrape(line, headers, is_use):
    seen = traffic()

    uses = [seen.use(packet, 0) for packet in (request(line, headers), data(SERVER, CLIENT))]

    assert uses == ["traffic on port 8000" * is_use] * 2


def test_probe_does_not_excuse_what_follows_on_its_connection():
    seen = traffic()
    seen.use(request("GET /healthz"), 0)

    assert seen.use(data(CLIENT, SERVER, b"\x00anything"), 0)


@pytest.mark.parametrize(
    ("packet", "own", "has_company", "use"),
    [
        (data((POD, 50000), (PEER, 6379)), [], False, "traffic with 10.0.9.9"),
        (data((PEER, 6379), (POD, 50000)), [(50000, 6379)], True, "traffic with 10.0.9.9"),
        (data((POD, 50000), (PEER, 6379)), [], True, ""),
        (data(CLIENT, (POD, 15006)), [], True, "traffic on port 15006"),
        (
            data((LOOPBACK, 50000), (LOOPBACK, 8000)),
            [],
            True,
            "traffic inside its pod on port 8000",
        ),
        (data((LOOPBACK, 50000), (LOOPBACK, 8000)), [(50000, 8000)], False, ""),
        (data((LOOPBACK, 50000), (LOOPBACK, 15006)), [], True, ""),
        (data(CLIENT, (POD, 9000), is_udp=True), [(9000, 0)], False, "traffic with 10.0.9.9"),
        (data(CLIENT, (POD, 5353), is_udp=True), [], False, ""),
        (Packet(*CLIENT, *SERVER, flags=SYN), [], False, ""),
    ],
)
def test_whose_traffic_counts(packet, own, has_company, use):
    assert traffic(*own, has_company=has_company).use(packet, 0) == use


def test_only_as_many_tls_connections_as_the_kubelet_makes_pass_for_probes():
    def uses(address, period):
        seen, found = traffic(), 0
        for number in range(1, 101):
            client, server, now = (address, 40000 + number), (POD, 8443), 1000 + number * period
            seen.use(Packet(*client, *server, flags=SYN), now)
            found += bool(seen.use(data(client, server), now))
        return found

    assert (uses(NODE, 10), uses(PEER, 10)) == (0, 100)
    assert uses(NODE, 1) > 80


def test_request_is_unanswered_until_the_server_speaks_or_closes():
    seen, closed = traffic((8000, 40000)), traffic()
    for each in (seen, closed):
        each.use(request("GET /slow"), 0)

    assert (seen.unanswered(), closed.unanswered()) == (
        "a request on port 8000 has no reply yet",
        "",
    )
    seen.use(data(SERVER, CLIENT), 0)
    # Such as the acknowledgement of a ping in HTTP/2.
    seen.use(data(CLIENT, SERVER, bytes(17)), 0)
    assert seen.unanswered() == ""


@pytest.mark.parametrize(
    ("each_half_second", "is_computing"),
    [([0.02] * 100, False), ([0, 0.1, 0, 0, 0, 0] * 9, False), ([0.5], True), ([0.04] * 9, True)],
)
def test_timers_and_probes_are_not_computing_but_a_throttled_job_is(each_half_second, is_computing):
    meter, total, found = CpuMeter(0, 0), 0, []

    for number, seconds in enumerate(each_half_second, 1):
        total += seconds
        found.append(meter.is_computing(total, number / 2))

    assert any(found) == found[-1] == is_computing
    assert not meter.is_computing(total, len(found) / 2 + 0.5)


@pytest.mark.parametrize(
    ("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")]
)
def test_probe_is_known_by_its_port_and_target_while_it_connects(family, host):
    """The first caller fills the server's queue, so the probe's handshake does not end."""
    with (
        socket.create_server((host, 0), family=family, backlog=0) as server,
        socket.create_connection(server.getsockname()[:2]),
        socket.socket(family) as probe,
    ):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 1))
        probe.setblocking(False)
        probe.connect_ex(server.getsockname())
        target = ipaddress.ip_address(host).packed, server.getsockname()[1]

        assert list(probes_of([os.getpid()])) == [(probe.getsockname()[1], target)]
