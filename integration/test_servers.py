"""Servers that nobody here wrote restore, and go on working."""

import pytest

from integration import cluster, expect, model, sleeping
from integration.cluster import template
from integration.node import images

NODE_SERVER = """
const born = String(Math.random());
require("http").createServer(async (_, reply) =>
    reply.end(born + await require("fs/promises").readFile("/etc/hostname"))).listen(8000)
"""
GRPC_SERVER = """
import concurrent.futures, grpc
serving = grpc.unary_unary_rpc_method_handler(lambda *_: b"\\x08\\x01")
health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": serving})
server = grpc.server(concurrent.futures.ThreadPoolExecutor(), [health])
server.add_insecure_port("[::]:8000")
server.start()
server.wait_for_termination()
"""
GRPC_CLIENT = """
import grpc, sys
channel = grpc.insecure_channel(f"{sys.argv[1]}:8000")
print(channel.unary_unary("/grpc.health.v1.Health/Check")(b"", 10).hex())
"""
TOMCAT = (
    "CATALINA_BASE=/var/lib/tomcat10 CATALINA_TMPDIR=/tmp /usr/share/tomcat10/bin/catalina.sh run"
)
ETCD = "etcd --listen-client-urls=http://0.0.0.0:8000 --advertise-client-urls=http://localhost:8000"
NGINX = (
    "echo 'server { listen 8000; return 200 $request_id; }' > /etc/nginx/conf.d/id.conf;"
    " sed -i 's/worker_processes auto/worker_processes 1/' /etc/nginx/nginx.conf;"
    " nginx -g 'daemon off;'"
)
# The probes of two of them read /etc/hostname, and V8 uses protection keys where the CPU has them.
ACCEPTING = {**cluster.AUTO, "warmpod.io/accept": "random-state, pod-file-read, memory-settings"}
HTTP_SERVERS = {
    "gunicorn": (
        ["gunicorn", "-w3", "-b:8000", "wsgiref.simple_server:demo_app"],
        8000,
        "/",
        "Hello",
    ),
    "node": (["node", "-e", NODE_SERVER], 8000, "/", "pod-1"),
    "tomcat": (["sh", "-c", TOMCAT], 8080, "/", "It works"),
    "caddy": (
        ["caddy", "file-server", "--listen=:8000", "--root=/etc"],
        8000,
        "/hostname",
        "pod-1",
    ),
}


@pytest.fixture(scope="module", autouse=True)
def image():
    cluster.ensure_image(images.SERVERS, images.servers())


def replica_of(namespace, command, probe, **more):
    probe = {**probe, "periodSeconds": 1}
    is_known = any(name in " ".join(command) for name in ("nginx", "gunicorn", "python3"))
    more["annotations"] = cluster.AUTO if is_known else ACCEPTING
    pod = template("", image=images.SERVERS, command=command, readinessProbe=probe, **more)
    expect.captured(namespace.start(pod))
    return expect.restored(namespace.start(pod))


@pytest.mark.slow
@pytest.mark.parametrize("name", HTTP_SERVERS)
def test_http_server_answers(namespace, name):
    command, port, url, words = HTTP_SERVERS[name]

    replica = replica_of(namespace, command, {"httpGet": {"path": url, "port": port}})

    address = replica.addresses[0]
    assert all(words in cluster.get(address, url, port) for _ in range(20))
    assert replica.restarts == 0


def test_nginx_repeats_no_request_id(namespace):
    replica = replica_of(namespace, ["sh", "-c", NGINX], {"httpGet": {"port": 8000}})

    pods = (replica, cluster.Pod(namespace.name, "pod-0"))

    assert len({pod.get("/") for pod in pods for _ in range(50)}) == 100


def test_nginx_that_serves_its_hostname_is_not_captured(namespace):
    command = ["sh", "-c", NGINX.replace("$request_id", "$hostname")]
    probe = {"httpGet": {"port": 8000}, "periodSeconds": 1}

    pod = namespace.start(template("", image=images.SERVERS, command=command, readinessProbe=probe))

    expect.not_captured(pod, "own-name", "$hostname")


def test_node_that_has_loaded_crypto_is_not_captured(namespace):
    command = ["node", "-e", f"require('crypto').randomUUID();{NODE_SERVER}"]
    probe = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}

    pod = namespace.start(template("", image=images.SERVERS, command=command, readinessProbe=probe))

    expect.not_captured(pod, "randomUUID", "random-pool")


def test_redis_stores_and_forks_to_save(namespace):
    replica = replica_of(namespace, ["redis-server"], {"exec": {"command": ["redis-cli", "ping"]}})

    replica.execute("sh", "-c", "redis-cli set key value && redis-cli bgsave")

    assert replica.execute("redis-cli", "get", "key") == "value\n"
    cluster.wait_for(lambda: "saving terminated with success" in replica.logs(), "the save")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["python3", "-c", GRPC_SERVER], ETCD.split()], ids=["python", "etcd"]
)
def test_grpc_server_passes_its_probes_through_a_slow_capture(namespace, command, slow_dumps):
    probe = {"grpc": {"port": 8000}}
    tight = {**probe, "periodSeconds": 1, "failureThreshold": 1, "initialDelaySeconds": 4}

    replica = replica_of(namespace, command, probe, livenessProbe=tight)

    assert replica.restarts == cluster.Pod(namespace.name, "pod-0").restarts == 0


@pytest.mark.slow
def test_grpc_server_sleeps_through_its_probes_and_a_call_wakes_it(namespace):
    probe = {"grpc": {"port": 8000}, "periodSeconds": 1}
    probes = {"readinessProbe": probe, "livenessProbe": probe | {"initialDelaySeconds": 3}}
    more = {"command": ETCD.split(), "annotations": sleeping.annotations("2s"), **probes}
    pod = sleeping.asleep(namespace.start(template("", image=images.SERVERS, **more)).ready())

    sleeping.stays(pod, "Asleep", 5)

    assert (pod.restarts, pod.container()["ready"]) == (0, True)
    assert cluster.run("python3", "-c", GRPC_CLIENT, pod.addresses[0]).stdout == "0801\n"
    pod.event("Awake")


@pytest.mark.slow
def test_language_model_answers_as_its_donor_does(namespace):
    model.load()
    donor = expect.captured(namespace.start(model.template(cluster.AUTO)))

    replica = expect.restored(namespace.start(model.template(cluster.AUTO)))

    answers = [
        pod.get("/generate?prompt=What+is+the+capital+of+France") for pod in (donor, replica)
    ]
    assert [answer["pod"] for answer in answers] == [donor.name, replica.name]
    assert answers[0]["text"] == answers[1]["text"]
    assert "Paris" in answers[1]["text"]
