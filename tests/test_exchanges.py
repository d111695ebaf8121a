"""Whether a request is in flight, however its bytes are cut into packets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod.shim.net import packets
from warmpod.shim.sleep import exchanges

GET = b"GET /a HTTP/1.1\r\nHost: x\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"
REPLIES = [
    OK + b"Content-Length: 11\r\n\r\n0\r\n\r\nHTTP/1",
    OK + b"content-length:0\r\n\r\n",
    OK + b"Transfer-Encoding: gzip, Chunked\r\n\r\n3\r\n100\r\n0\r\n\r\n",
    OK + b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
]


def cut(data, sizes):
    for size in [*sizes, len(data)]:
        part, data = data[:size], data[size:]
        if part:
            yield part


def frame(kind, flags, stream, payload=b"abc"):
    return len(payload).to_bytes(3, "big") + bytes([kind, flags, 0, 0, 0, stream]) + payload


sizes = st.lists(st.integers(1, 30), max_size=6)


@given(st.lists(st.sampled_from(REPLIES), min_size=1, max_size=3), sizes, sizes)
def test_request_is_in_flight_from_its_first_byte_to_its_replys_last(replies, asking, answering):
    state = exchanges.Http1()
    for reply in replies:
        for part in cut(GET, asking):
            state.from_client(part)
        for part in cut(reply, answering):
            assert state.is_open
            state.from_server(part)
        assert not state.is_open


@pytest.mark.parametrize("first", REPLIES)
def test_second_of_two_pipelined_requests_stays_in_flight(first):
    (state := exchanges.Http1()).from_client(GET + GET.replace(b"GET", b"HEAD"))

    state.from_server(first)
    assert state.is_open
    state.from_server(OK + b"Content-Length: 5\r\n\r\n")
    assert not state.is_open


@pytest.mark.parametrize("reply", [OK + b"\r\ndata: 1\n\n", b"HTTP/1.1 101 Switching\r\n\r\n"])
def test_reply_with_no_stated_end_stays_in_flight(reply):
    (state := exchanges.Http1()).from_client(GET)

    state.from_server(reply)
    state.from_server(REPLIES[1])

    assert state.is_open


@pytest.mark.parametrize(("skipped", "is_open"), [(5, False), (4, True), (50, True)])
def test_missed_bytes_count_only_within_a_body(skipped, is_open):
    (state := exchanges.Http1()).from_client(GET)

    state.from_server(OK + b"Content-Length: 7\r\n\r\n")
    state.from_server(b"ab", skipped)

    assert state.is_open is is_open


@pytest.mark.parametrize(("request_", "is_open"), [(b"PING\r\n", False), (b"\x16\x03\x01", True)])
def test_other_protocol_is_idle_once_the_server_speaks_unless_it_is_tls(request_, is_open):
    (state := exchanges.beginning_with(request_)).from_client(request_)
    assert state.is_open

    state.from_server(b"+PONG\r\n")

    assert state.is_open is is_open


@given(sizes, sizes)
def test_http_2_is_busy_while_a_stream_is_open_and_a_ping_opens_none(asking, answering):
    hello = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(1, 4, 1) + frame(1, 5, 3)
    state = exchanges.beginning_with(hello)
    for part in cut(hello + frame(3, 0, 3), asking):
        state.from_client(part)
    for part in cut(
        frame(4, 1, 0) + frame(1, 4, 1) + frame(0, 0, 1) + frame(1, 5, 1, b""), answering
    ):
        assert state.is_open
        state.from_server(part)

    state.from_client(frame(6, 0, 0))

    assert not state.is_open


@given(st.binary(max_size=50))
def test_packet_that_is_sent_again_has_a_valid_checksum(payload):
    ip = bytes([0x45, 0, 0, 40 + len(payload), *bytes(8), 10, 0, 0, 1, 10, 0, 0, 2])
    tcp = bytes([0, 80, 0, 81, *bytes(8), 0x50, 0x18, 1, 1, 9, 9, 0, 0])

    sent = packets.with_checksum(packets.parse(ip + tcp + payload + b"padding"))

    words = ip[12:] + bytes([0, 6, 0, 20 + len(payload)]) + sent[20:] + bytes(len(payload) % 2)
    assert (
        sum(int.from_bytes(words[at : at + 2], "big") for at in range(0, len(words), 2)) % 0xFFFF
        == 0
    )
    assert sent[40:] == payload
