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
    """From the moment that the pod has an address, and without waiting for answers."""
    plain = f"GET /note?text={MARKER} HTTP/1.0\r\n\r\n"
    disguised = f"GET /alive HTTP/1.0\r\nUser-Agent: kube-probe/1.34\r\nX-Note: {MARKER}\r\n\r\n"
    while not stop.wait(0.02):
        for port, text in ((8000, plain), (8000, disguised), (9000, MARKER)):
            with suppress(OSError), cluster.connect(address, port, timeout=0.05) as line:
                line.sendall(text.encode())


def test_no_request_is_in_a_snapshot(namespace):
    alive = {"httpGet": {"path": "/alive", "port": 8000}, **TIGHT}
    ports = [{"name": "http-metrics", "containerPort": 9000}]
    pod, stop = template("recorder", "4", livenessProbe=alive, ports=ports), threading.Event()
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_liveness_probe_that_really_fails_kills_a_donor_whose_next_run_is_not_gated(namespace):
    failing = {"httpGet": {"path": "/health", "port": 8000}, **TIGHT}

    donor = namespace.start(template("recorder", "600", livenessProbe=failing))

    cluster.wait_for(lambda: donor.container().get("restartCount"), "the kubelet to restart it")
    assert any("statuscode: 503" in event["message"] for event in donor.events("kubelet"))
    assert "Restarted" in donor.event("SnapshotNotCaptured", nth=1)["message"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("kind", "port"), [(socket.SOCK_STREAM, 9000), (socket.SOCK_DGRAM, 9001)])
def test_peer_reaches_a_starting_pod_and_no_snapshot_holds_what_it_sent(namespace, kind, port):
    donor = namespace.start(template("recorder", "600", ports=[{"containerPort": port}]))
    address = donor.addresses[0]

    def is_noticed():
        with (
            suppress(ConnectionRefusedError),
            cluster.in_network(),
            socket.socket(type=kind) as line,
        ):
            # A packet that was dropped would not be sent again within this time.
            line.settimeout(0.9)
            line.connect((address, port))
            line.send(b"peer")
        return [event for event in donor.events() if event["reason"] == "SnapshotNotCaptured"]

    (event,) = cluster.wait_for(is_noticed, "the peer to be noticed")

    assert "StartNeedsTraffic" in event["message"]
    assert donor.get("/has_heard?text=peer") > 0


@pytest.mark.slow
def test_idle_pod_that_another_pod_waits_for_gets_its_serving_port_back(namespace):
    donor = namespace.start(template("recorder", "600"))
    ask = f"import socket; socket.create_connection(({donor.addresses[0]!r}, 8000), 0.5)"
    command = ["sh", "-c", f'while true; do python3 -c "{ask}"; sleep 0.5; done']

    namespace.start(template("plain", command=command, annotations={}))

    assert "waiting for port 8000" in donor.event("SnapshotNotCaptured")["message"]


@pytest.mark.slow
def test_pause_does_not_fail_a_sidecars_probe_of_the_server(namespace, slow_dumps):
    pod = template("recorder", "3")
    ask = "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/alive')"
    alive = {"exec": {"command": ["python3", "-c", ask]}, **TIGHT, "timeoutSeconds": 3}
    sidecar = {"name": "sidecar", "command": ["sleep", "infinity"], "livenessProbe": alive}
    pod["spec"]["containers"].append(pod["spec"]["containers"][0] | sidecar)

    donor = expect.captured(namespace.start(pod))

    assert not [e for e in donor.events("kubelet") if "Liveness" in e["message"]]


@pytest.mark.slow
def test_dump_that_makes_no_progress_is_given_up(namespace):
    with cluster.delayed("checkpoint", 600):
        donor = expect.not_captured(namespace.start(template("plain")), "no progress")

    assert donor.get("/health")


def test_node_without_etc_protocols_captures_and_restores(namespace):
    hidden = cluster.path("/etc/protocols").rename(cluster.path("/etc/protocols.hidden"))
    try:
        expect.cloned(namespace, template("plain"))
    finally:
        hidden.rename(cluster.path("/etc/protocols"))
