"""What public charts put into a pod: hooks, hostIPC, several containers, and rollouts."""

import socket

import pytest

from integration import cluster, expect, shapes
from integration.node import pki
from integration.shapes import engine, hook, probe

READY = {"readinessProbe": probe(1)}
GET = "python3 -c \"import urllib.request as u; u.urlopen('{}')\""


def test_post_start_hook_has_run_once_in_a_restored_pod(namespace):
    request = GET.format("http://localhost:8000/write?path=/tmp/asked&text=yes")
    script = f"until {request}; do sleep 0.2; done; sleep 1; echo pulled >>/models/log"

    _, replica = expect.cloned(namespace, engine(lifecycle=hook(script), **READY))

    assert replica.get("/read?path=/models/log") == "pulled\n"
    assert replica.get("/read?path=/tmp/asked") == "yes"


def test_post_start_hook_that_no_snapshot_can_replace_keeps_the_pod_cold(namespace, shared):
    volume = [("/shared", cluster.host_path(shared[0]))]
    with cluster.in_network():
        registry = socket.create_server((pki.ADDRESS, 0))
    call = f"import socket; socket.create_connection({registry.getsockname()})"
    scripts = {
        "uses 'HOSTNAME'": "echo $HOSTNAME >/models/member",
        "name or address in '/tmp/member'": "cat /proc/sys/kernel/host* >/tmp/member",
        "on a persistent volume": "echo started >>/shared/members",
        "of another host": f'python3 -c "{call}"',
    }
    templates = [
        engine(lifecycle=hook(script), volumes=volume * ("/shared" in script), **READY)
        for script in scripts.values()
    ]

    with registry:
        for cause, pod in zip(scripts, namespace.start_all(templates), strict=True):
            expect.not_captured(pod, "Unsafe", cause, "post-start")


@pytest.mark.slow
def test_accepted_post_start_hook_runs_again(namespace):
    accepting = {**cluster.AUTO, "warmpod.io/accept": "post-start"}
    pod = engine(lifecycle=hook("echo $HOSTNAME >/models/member"), annotations=accepting, **READY)

    _, replica = expect.cloned(namespace, pod)

    assert replica.get("/read?path=/models/member") == f"{replica.name}\n"


@pytest.mark.slow
def test_host_ipc_pod_restores_into_the_nodes_namespace_and_leaves_its_objects(namespace):
    segment = cluster.run("ipcmk", "-M", "4096").stdout.split()[-1]
    try:
        _, replica = expect.cloned(namespace, engine(pod={"hostIPC": True}, **READY))
        seen = replica.get("/read?path=/proc/sysvipc/shm")
        assert _segments(seen) == _segments(cluster.run("cat", "/proc/sysvipc/shm").stdout)
        assert segment in _segments(seen)
    finally:
        cluster.run("ipcrm", "-m", segment)


def _segments(table):
    return {number: key for key, number, *_ in map(str.split, table.splitlines()[1:])}


@pytest.mark.slow
def test_host_ipc_pod_that_keeps_shared_memory_starts_cold(namespace):
    name = f"/dev/shm/{namespace.name}"
    command = ["sh", "-c", f"exec 5<>{name} python3 -B /app/engine.py"]

    pod = namespace.start(engine(command=command, pod={"hostIPC": True}, **READY))

    expect.not_captured(pod, name, "Remove hostIPC")
    cluster.run("rm", name)


@pytest.mark.slow
def test_two_chosen_containers_are_captured_in_one_pod(namespace):
    both = {**cluster.AUTO, "warmpod.io/containers": "main, second"}
    tight = {"periodSeconds": 1, "failureThreshold": 2}
    pod = cluster.template("engine", annotations=both, livenessProbe=probe(1, 4) | tight)
    env = [{"name": "PORT", "value": "8200"}, {"name": "LOAD", "value": "2"}]
    probes = {"startupProbe": probe(1, port=8200), "livenessProbe": probe(port=8200) | tight}
    shapes.with_container(pod, "containers", "second", "engine", env=env, **probes)
    source = namespace.start(pod)
    endings = [source.event(*expect.CAPTURE_ENDED, nth=n)["reason"] for n in range(2)]
    assert endings == ["SnapshotCaptured"] * 2, source.story()

    replica = namespace.start(pod).ready()

    for port in (8000, 8200):
        assert replica.get("/birth", port=port) == source.ready().get("/birth", port=port)
    assert (source.container("main")["restartCount"], source.restarts) == (0, 0)


def test_all_blockers_are_in_one_event(namespace):
    pod = engine("--host=$(IP)", env={"IP": cluster.field("status.podIP")}, stdin=True, **READY)
    pod["spec"]["shareProcessNamespace"] = True

    expect.missed(namespace.start(pod), "shareProcessNamespace", "stdin", "$(IP)")


@pytest.mark.slow
def test_rollout_waits_for_the_snapshot_and_blames_no_other_deployment(namespace):
    namespace.deploy("other", engine(env={"MODEL": "other"}, **READY))
    expect.captured(namespace.new_pod("other"))
    pod = engine(load=4, **READY)
    with cluster.delayed("restore", 4):
        namespace.deploy("llm", pod)
        source = expect.missed(namespace.new_pod("llm"), "NoSnapshot")
        assert not [e for e in source.events() if e["reason"] == "SnapshotCaptured"]
        namespace.deploy("llm", pod, replicas=2)
        replica = expect.restored(namespace.new_pod("llm", source))

    assert "for another pod's capture" in replica.event("SnapshotRestored")["message"]


@pytest.mark.slow
@pytest.mark.parametrize("reads_limit", [False, True], ids=["unread", "read"])
def test_snapshot_outlives_other_requests_and_a_higher_limit(namespace, reads_limit):
    def sized(limit, request):
        script = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes;"
        command = ["sh", "-c", f"{script * reads_limit} exec python3 -B /app/engine.py"]
        resources = {"limits": {"memory": limit}, "requests": {"memory": request, "cpu": "10m"}}
        return engine(command=command, resources=resources, **READY)

    expect.captured(namespace.start(sized("200Mi", "50Mi")))

    larger = namespace.start(sized("400Mi", "300Mi"))

    expect.missed(larger, "memory limit") if reads_limit else expect.restored(larger)


@pytest.mark.slow
def test_new_key_in_a_secret_keeps_the_snapshot_unless_it_was_sought(namespace):
    def with_keys(*keys):
        name = "-".join(keys)
        about = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        namespace.apply({**about, "stringData": dict.fromkeys(keys, "x")})
        script = "import os; open('/keys/token'); os.path.exists('/keys/flag'); import engine"
        volumes = [("/keys", {"secret": {"secretName": name}})]
        command = ["python3", "-Bc", script]
        return engine(command=command, workingDir="/app", volumes=volumes, **READY)

    expect.captured(namespace.start(with_keys("token")))

    unread, sought = namespace.start_all([with_keys("token", "more"), with_keys("token", "flag")])

    assert expect.restored(unread).get("/read?path=/keys/more") == "x"
    expect.missed(sought, "file /keys/flag")


def test_policy_shortens_a_startup_probes_period_and_keeps_its_time_limit(namespace):
    slow = {**probe(10), "failureThreshold": 30}
    off = {"warmpod.io/snapshot": "off"}

    with shapes.probe_policy(namespace):
        ours, *others = (
            shapes.admitted(namespace, engine(startupProbe=slow, annotations=annotations))
            for annotations in (cluster.AUTO, off, {})
        )

    assert (ours["periodSeconds"], ours["failureThreshold"]) == (1, 300)
    assert [ours | {"periodSeconds": 10, "failureThreshold": 30}] * 2 == others
