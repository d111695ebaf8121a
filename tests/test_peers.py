"""Which calls of a start-up hold for every pod."""

from ipaddress import ip_address

import pytest

from warmpod.shim.net import peers
from warmpod.shim.net.peers import Heard, Outbound, PeerCall

NEAR, PUBLIC = "10.96.0.7", "93.184.216.34"
GET, POST = b"GET /a?b=/v1/traces HTTP/1.1\r\n", b"POST /members HTTP/1.1\r\n"
JSON = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n\r\nLast-Modified: no header"
FILE = b"HTTP/1.0 200 OK\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\r\n"
HELLO = b"\x16\x03\x01\x02\x00\x01"
BIG = 1 << 20


def call(*payloads, to=NEAR, port=8000, sent=200, received=600):
    heard = Heard()
    for payload in payloads:
        assert payload.startswith(peers.OPENINGS)
        heard.add(payload)
    return PeerCall(ip_address(to), port, 40000, False, sent, received, heard)


@pytest.mark.parametrize(
    ("calls", "verdict"),
    [
        ([call(GET, JSON)], "cold"),
        ([call()], "cold"),
        ([call(HELLO, port=443)], "cold"),
        ([call(HELLO, to="34.118.224.1", port=443)], "cold"),
        ([call(POST, to=PUBLIC, port=80)], "cold"),
        ([call(HELLO, to=PUBLIC, port=27017)], "cold"),
        ([call(sent=BIG, received=BIG)], "cold"),
        ([call(GET, FILE), call(POST)], "cold"),
        ([call(GET, FILE), call(GET, port=8001)], "cold"),
        ([call(GET, FILE.replace(b"200", b"401"))], "cold"),
        ([call(b"POST /v1/traces HTTP/1.1", POST)], "cold"),
        ([call(POST, port=2000)], "cold"),
        ([call(POST, to="169.254.1.1", port=8500)], "cold"),
        ([call(GET, JSON), call(GET, FILE)], "fetched"),
        ([call(HELLO, received=BIG)], "fetched"),
        ([call(HELLO, to=PUBLIC, port=443)], "fetched"),
        ([call(b"PUT /latest/api/token HTTP/1.1", to="169.254.169.254", port=80)], "fetched"),
        ([call(sent=0, received=120)], "nothing"),
        ([call(port=4317), call(b"POST /otlp/v1/logs HTTP/1.1")], "nothing"),
        ([call(b"POST /api/12/envelope/ HTTP/1.1")], "nothing"),
    ],
)
def test_only_downloads_and_telemetry_carry_over(calls, verdict):
    findings, fetched = peers.judge(calls, ["10.88.0.5", "34.118.224.1"])

    assert ("cold" if findings else "fetched" if fetched else "nothing") == verdict


@pytest.mark.parametrize(
    ("payloads", "is_wrong"),
    [
        ((), True),
        ((HELLO,), True),
        ((GET, b"HTTP/1.1 101 Switching Protocols\r\n"), True),
        ((GET, JSON), False),
        ((HELLO + b"\x08http/1.1",), False),
        ((b"PRI * HTTP/2.0",), False),
    ],
)
def test_only_an_http_connection_may_stay_open(payloads, is_wrong):
    line = Outbound("it", ip_address(NEAR), 8000, 40000)

    assert bool(list(peers.still_open([line], [call(*payloads)]))) is is_wrong
