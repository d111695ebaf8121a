"""No request gets into a snapshot, and no capture gets a pod killed."""

import socket
import threading
from contextlib import suppress

import pytest

from integration import cluster, expect
from integration.cluster import template

MARKER = "marker-7f3a9c"
TIGHT = {"periodSeconds": 1, "failureThreshold": 1, "initialDelaySeconds": 3}


def send_markers(address, stop):
    """From the moment that the pod has an address, on each port and without waiting for answers."""
    requests = {
        8000: f"GET /note?text={MARKER} HTTP/1.0\r\n\r\n",
        9000: MARKER,
    }
    disguised = f"GET /alive HTTP/1.0\r\nUser-Agent: kube-probe/1.34\r\nX-Note: {MARKER}\r\n\r\n"
    while not stop.wait(0.02):
        for port, text in (*requests.items(), (8000, disguised)):
            with suppress(OSError), cluster.connect(address, port, timeout=0.05) as line:
                line.sendall(text.encode())
        with cluster.in_network(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as line:
            line.sendto(MARKER.encode(), (address, 9001))


def test_no_request_is_in_a_snapshot(namespace):
    alive = {"httpGet": {"path": "/alive", "port": 8000}, **TIGHT}
    pod, stop = template("recorder", "4", livenessProbe=alive), threading.Event()
    leases = cluster.path("/var/lib/cni/networks/pods")
    before = set(leases.glob("10.*"))
    donor = namespace.start(pod)
    (lease,) = cluster.wait_for(
        lambda: set(leases.glob("10.*")) - before, "an address", pause=0.005
    )
    sender = threading.Thread(target=send_markers, args=(lease.name, stop))
    sender.start()
    try:
        expect.captured(donor)
    finally:
        stop.set()
        sender.join()

    files = [f for f in cluster.path(namespace.snapshots()[0]["path"]).rglob("*") if f.is_file()]
    assert any(b"/app/recorder.py" in file.read_bytes() for file in files)
    assert not any(MARKER.encode() in file.read_bytes() for file in files)
    assert donor.get(f"/has_heard?text={MARKER}") > 0
    assert expect.restored(namespace.start(pod)).get(f"/has_heard?text={MARKER}") == 0


def test_request_that_arrives_during_a_capture_is_answered_after_it(namespace):
    alive = {"httpGet": {"path": "/alive", "port": 8000}, **TIGHT}
    donor = namespace.start(template("recorder", "4", livenessProbe=alive))

    assert donor.get("/health") is None
    assert expect.captured(donor)


@pytest.mark.parametrize(
    "probe",
    [
        {"httpGet": {"path": "/alive", "port": 8000}},
        {"httpGet": {"path": "/alive", "port": 8443, "scheme": "HTTPS"}},
        {"tcpSocket": {"port": 9000}},
        {"exec": {"command": ["true"]}},
    ],
    ids=["http", "https", "tcp", "exec"],
)
def test_slow_capture_under_a_tight_liveness_probe_kills_nothing(namespace, probe, slow_dumps):
    keys = {
        f"tls.{kind}": cluster.path(f"/etc/kubernetes/server.{kind}").read_text()
        for kind in ("crt", "key")
    }
    namespace.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tls"}, "stringData": keys}
    )
    volumes = [("/tls", {"secret": {"secretName": "tls"}})]
    pod = template("recorder", "3", "/tls", livenessProbe={**probe, **TIGHT}, volumes=volumes)

    donor = expect.captured(namespace.start(pod))

    assert cluster.warmpod_json("inspect", namespace.snapshots()[0]["id"])["pause_seconds"] > 4
    assert not [e for e in donor.events("kubelet") if "Liveness" in e["message"]]


def test_liveness_probe_that_really_fails_kills_a_donor_whose_next_run_is_not_gated(namespace):
    failing = {"httpGet": {"path": "/health", "port": 8000}, **TIGHT}

    donor = namespace.start(template("recorder", "600", livenessProbe=failing))

    cluster.wait_for(lambda: donor.container().get("restartCount"), "the kubelet to restart it")
    assert any("statuscode: 503" in event["message"] for event in donor.events("kubelet"))
    assert "Restarted" in donor.event("SnapshotNotCaptured", nth=1)["message"]


def test_start_that_waits_for_a_peer_is_let_through(namespace):
    donor = namespace.start(template("recorder", "600"))

    with cluster.connect(donor.addresses[0], 9000, timeout=90) as line:
        line.sendall(b"peer")

    assert "StartNeedsTraffic" in donor.event("SnapshotNotCaptured")["message"]
    cluster.wait_for(lambda: donor.get("/has_heard?text=peer"), "the peer to be heard")


def test_node_without_etc_protocols_captures_and_restores(namespace):
    hidden = cluster.path("/etc/protocols").rename(cluster.path("/etc/protocols.hidden"))
    try:
        expect.cloned(namespace, template("plain"))
    finally:
        hidden.rename(cluster.path("/etc/protocols"))
