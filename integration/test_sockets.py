"""A replica has its own addresses, and the donor's connections within the container."""

import socket
from types import SimpleNamespace

import pytest

from integration import cluster, expect
from integration.node.pki import ADDRESS


@pytest.fixture(scope="module")
def pair():
    namespace = cluster.Namespace()
    with cluster.in_network():
        outside = socket.create_server((ADDRESS, 0))
    env = {"POD_IPS": cluster.field("status.podIPs"), "OUTSIDE_HOST": ADDRESS}
    env["OUTSIDE_PORT"] = str(outside.getsockname()[1])
    only_listens = {**cluster.AUTO, "warmpod.io/ignore-env": "POD_IPS"}
    only_listens["warmpod.io/accept"] = "outside-connection"
    pod = cluster.template("sockets", env=env, annotations=only_listens)
    donor = expect.captured(namespace.start(pod))
    to_donor, _ = outside.accept()
    with cluster.in_network():
        # Sees every IPv4 packet that reaches the node, with the card that sent it.
        wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x0800))
        wire.bind(("cni0", 0x0800))
        wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    replica = expect.restored(namespace.start(pod))
    with outside, to_donor, wire:
        yield SimpleNamespace(**locals())
    namespace.delete()


def test_listeners_answer_on_the_new_addresses(pair):
    v4, v6 = pair.replica.addresses

    for address, port in ((v4, 8000), (v6, 8006), (v4, 9090), (v6, 9090)):
        assert cluster.get(address, "/hostname", port) == pair.replica.name
    with cluster.in_network(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as line:
        line.settimeout(5)
        line.sendto(b"ping", (v4, 9001))
        assert line.recvfrom(100) == (b"ping", (v4, 9001))
    assert pair.replica.get("/new_unix_connections") == 2


@pytest.mark.parametrize("name", ["pod-v4", "pod-v6", "mapped", "loopback", "abstract", "path"])
def test_connection_between_two_processes_goes_on(pair, name):
    for pod in (pair.replica, pair.donor):
        v4, v6 = pod.addresses
        answer, address = pod.get(f"/between?name={name}")
        assert answer == "ping"
        assert address == {"pod-v4": [v4], "pod-v6": [v6], "mapped": [v4]}.get(name, address)


def test_outside_connection_reads_as_closed_and_can_be_made_again(pair):
    assert pair.replica.get("/outside_reads") == ""
    assert pair.replica.get("/reconnect") == pair.replica.addresses[0]


def test_donor_keeps_its_outside_connection(pair):
    pair.to_donor.sendall(b"still here")

    assert pair.donor.get("/outside_reads") == "still here"


def test_no_packet_leaves_under_the_donors_address(pair):
    old, new = (socket.inet_aton(pod.addresses[0]) for pod in (pair.donor, pair.replica))
    pair.wire.setblocking(False)
    senders = set()
    with pytest.raises(BlockingIOError):
        while frame := pair.wire.recv(64):
            senders.add((frame[6:12], frame[26:30]))

    (card,) = {card for card, source in senders if source == new}
    assert (card, old) not in senders


def test_audit_names_the_outside_connection(pair):
    (snapshot,) = pair.namespace.snapshots()

    audit = {
        item["kind"]: item for item in cluster.warmpod_json("inspect", snapshot["id"])["audit"]
    }

    assert f"{ADDRESS} port {pair.outside.getsockname()[1]}" in audit["outside-connection"]["what"]
    assert audit.keys() == {"outside-connection"}
