"""Pod networks as clusters have them: kube-proxy's Services, a mesh's redirect, two IP families."""

import subprocess
from contextlib import ExitStack, suppress

import pytest

from integration import cluster, expect, sleeping
from integration.cluster import template
from integration.node import pki

# As Istio's init container does. The proxy's own port for probes is left out.
REDIRECT = """table inet mesh { chain inbound {
    type nat hook prerouting priority -100
    tcp dport != 15020 redirect to :15006
}; }"""
# It passes what was redirected, and the kubelet's probes, to the server over loopback.
ENVOY = """
import asyncio, os
async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
async def relay(reader, writer):
    try:
        answers, requests = await asyncio.open_connection("127.0.0.1", 8000)
    except OSError:
        return writer.close()
    await asyncio.gather(copy(reader, requests), copy(answers, writer))
async def main():
    for port in (15006, 15020):
        await asyncio.start_server(relay, None, port)
    await asyncio.Event().wait()
asyncio.run(main())
"""
SCRAPES_AND_A_SCAN = """
import socket, sys, time
def call(port, data):
    try:
        with socket.create_connection((sys.argv[1], port), 1.5) as line:
            line.sendall(data)
    except OSError:
        pass
for port in (8000, 9000, 22):
    call(port, b"")
while True:
    for port in (8000, 9000):
        call(port, b"GET /metrics HTTP/1.1\\r\\nUser-Agent: Prometheus/3\\r\\n\\r\\n")
    time.sleep(0.2)
"""
# As Istio's ambient mode does in the pod, and on the node for the kubelet's probes.
TO_ZTUNNEL = """table inet mesh { chain outbound {
    type nat hook output priority -100
    oif != lo meta mark & 0xfff != 0x539 meta l4proto tcp redirect to :15001
}; }"""
PROBE_SOURCE = """table inet ambient { chain out {
    type nat hook postrouting priority 100
    ip daddr 10.88.0.0/16 tcp dport 8443 snat ip to 169.254.7.127
}; }"""
SEND_A_TRACE = f"""
import urllib.request
urllib.request.urlopen("http://{pki.ADDRESS}:4318/v1/traces", b"spans")
"""
THROUGH_THE_TUNNEL = """
import contextlib, socket, sys, time
while True:
    with contextlib.suppress(OSError), socket.create_connection((sys.argv[1], 15008), 1) as line:
        line.sendall(b"encrypted")
        line.recv(100)
    time.sleep(0.2)
"""
IMAGE = {"image": cluster.images.PYTHON, "imagePullPolicy": "Never"}


def in_mesh(namespace, pod):
    """The pod's first container is the mesh's, and the kubelet's probe goes by way of it."""
    (main,) = pod["spec"]["containers"]
    main["readinessProbe"]["httpGet"]["port"] = 15020
    main["ports"] = [{"containerPort": cluster.PORT}]
    proxy = {"name": "istio-proxy", "command": ["python3", "-c", ENVOY], **IMAGE}
    pod["spec"]["containers"].insert(0, proxy)
    return with_rules(namespace, pod, REDIRECT)


def with_rules(namespace, pod, rules, prepare=lambda pid: None):
    """An init container holds the pod while its network is set up."""
    wait = ["sh", "-c", "trap exit TERM; sleep 60 & wait; true"]
    pod["spec"]["initContainers"] = [{"name": "istio-init", "command": wait, **IMAGE}]
    started = namespace.start(pod)
    find = ["pgrep", "-f", "^sleep 60$"]
    pid = cluster.wait_for(lambda: cluster.run(*find, check=False).stdout.strip(), started.story)
    cluster.run("nsenter", "--net", f"--target={pid}", "nft", "-f", "-", stdin=rules)
    prepare(pid)
    cluster.run("kill", pid)
    return started


@pytest.mark.slow
def test_scrapes_and_a_scan_do_not_spoil_a_capture(namespace):
    source = namespace.start(template("recorder", "8"))
    command = ["python3", "-c", SCRAPES_AND_A_SCAN, source.addresses[0]]

    namespace.start(template("plain", command=command, annotations={}))

    expect.captured(source)


@pytest.mark.slow
def test_pod_in_a_mesh_is_captured_without_an_early_request_and_is_restored(namespace):
    source = in_mesh(namespace, template("recorder", "4"))
    source.event("SnapshotMiss")
    with suppress(OSError):
        source.get("/note?text=early", timeout=1)

    expect.captured(source)
    replica = expect.restored(in_mesh(namespace, template("recorder", "4")))

    for address in replica.addresses:
        assert cluster.get(address, "/birth") == source.get("/birth")
    assert replica.get("/has_heard?text=early") == 0


@pytest.mark.slow
def test_pod_in_a_mesh_sleeps_through_its_probes_and_wakes(namespace):
    pod = in_mesh(namespace, sleeping.template()).ready()
    pod.state_file = cluster.path(
        f"/run/warmpod/containers/{pod.container('main')['containerID'][13:]}/state.json"
    )

    sleeping.asleep(pod)

    assert pod.get("/count") == 1
    assert sleeping.asleep(pod).container("main")["ready"]


@pytest.fixture
def ambient(namespace):
    """Starts a pod in the mesh. It sends a trace as it starts, and a peer pings its tunnel."""

    def start_ztunnel(pid):
        command = [cluster.NODE_EXEC, "python3", "-P", "/opt/src/integration/ztunnel.py", pid]
        proxy = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(cluster.run, "kill", proxy.stdout.readline().strip())

    def start(pod):
        (main,) = pod["spec"]["containers"]
        main["command"][:0] = ["sh", "-c", 'python3 -c "$0" && exec "$@"', SEND_A_TRACE]
        started = with_rules(namespace, pod, TO_ZTUNNEL, start_ztunnel)
        command = ["python3", "-c", THROUGH_THE_TUNNEL, started.addresses[0]]
        namespace.start(template("plain", command=command, annotations={}))
        return started

    with ExitStack() as stack:
        cluster.run("nft", "-f", "-", stdin=PROBE_SOURCE)
        stack.callback(cluster.run, "nft", "delete", "table", "inet", "ambient")
        yield start


@pytest.mark.slow
def test_ambient_meshs_tunnel_waits_for_a_capture_and_for_a_restore(ambient):
    source = expect.captured(ambient(template("plain", env={"START_SECONDS": "6"})))

    with cluster.delayed("restore", 5) as restoring:
        replica = ambient(template("plain", env={"START_SECONDS": "6"}))
        cluster.wait_for(restoring.exists, replica.story)
        with pytest.raises(ConnectionRefusedError):
            cluster.connect(replica.addresses[0], 15008, 1)
        expect.restored(replica)

    assert cluster.get(replica.addresses[0], "/birth", 15008) == source.get("/birth")


@pytest.mark.slow
def test_pod_in_an_ambient_mesh_sleeps_through_https_probes_and_pings(namespace, ambient):
    probe = {"httpGet": {"path": "/health", "port": 8443, "scheme": "HTTPS"}, "periodSeconds": 1}
    probe["initialDelaySeconds"] = 2
    more = sleeping.with_certificate(namespace)
    pod = ambient(sleeping.template("3s", livenessProbe=probe, **more))

    sleeping.asleep(pod.ready())
    # Long enough for failed probes to restart it.
    sleeping.stays(pod, "Asleep", 5)

    assert cluster.get(pod.addresses[0], "/count", 15008) == 1
    assert "inside its pod on port 8000" in sleeping.latest(pod, "Awake")["message"]
    assert pod.restarts == 0


@pytest.fixture
def kube_proxy():
    """With these flags it touches no sysctl of the machine."""
    flags = [f"--kubeconfig={pki.FOLDER}/admin.conf", "--proxy-mode=nftables", "--oom-score-adj=0"]
    flags += [f"--conntrack-{name}=0" for name in ("max-per-core", "min")]
    flags += [f"--conntrack-tcp-timeout-{name}=0" for name in ("established", "close-wait")]
    cluster.run("ip", "route", "add", "10.96.0.0/16", "dev", "node0", "src", pki.ADDRESS)
    script = 'echo $$; exec kube-proxy "$@" 2>/var/log/kube-proxy.log'
    command = [cluster.NODE_EXEC, "sh", "-c", script, "sh", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        pid = proxy.stdout.readline().strip()
        try:
            yield
        finally:
            cluster.run("kill", pid)
    cluster.run("ip", "route", "del", "10.96.0.0/16")
    for family in ("ip", "ip6"):
        cluster.run("nft", "delete", "table", family, "kube-proxy", check=False)


@pytest.mark.slow
def test_service_reaches_a_restored_pod_and_wakes_it(namespace, kube_proxy):
    pod = sleeping.template(mode="auto")
    source = expect.captured(namespace.start(pod))
    birth = source.get("/birth")
    source.delete()
    spec = {"selector": {"app": "llm"}, "ports": [{"port": 80, "targetPort": cluster.PORT}]}
    namespace.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "llm"}, "spec": spec}
    )
    address = cluster.api(f"namespaces/{namespace.name}/services/llm")["spec"]["clusterIP"]
    pod["metadata"]["labels"] = {"app": "llm"}
    replica = expect.restored(namespace.start(pod))

    def ask():
        with suppress(OSError):
            return cluster.get(address, "/birth", 80, timeout=1)

    assert cluster.wait_for(ask, "the Service") == birth
    sleeping.asleep(replica)
    assert cluster.get(address, "/birth", 80) == birth
