"""A pod that is deleted during its capture runs its preStop hook, and gets its grace period."""

import pytest

from integration import cluster, expect
from integration.cluster import PORT, host_path, template

GRACE = 8
_CALL = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{PORT}/drain')"
HOOKS = {
    "exec": {"exec": {"command": ["python3", "-c", _CALL]}},
    "http": {"httpGet": {"path": "/drain", "port": PORT}},
    "https": {"httpGet": {"path": "drain", "port": 8443, "scheme": "HTTPS"}},
    "none": None,
}


def start_all(namespace, shared):
    files = {
        f"tls.{k}": cluster.path(f"/etc/kubernetes/server.{k}").read_text() for k in ("crt", "key")
    }
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tls"}}
    namespace.apply(secret | {"stringData": files})
    volumes = [("/out", host_path(shared[0])), ("/tls", {"secret": {"secretName": "tls"}})]
    pods = namespace.start_all(
        [
            template(
                "draining",
                env={"HOOK": kind},
                lifecycle=hook and {"preStop": hook},
                volumes=volumes,
                pod={"terminationGracePeriodSeconds": GRACE},
            )
            for kind, hook in HOOKS.items()
        ]
    )
    return dict(zip(HOOKS, pods, strict=True))


def phase(pod):
    return cluster.warmpod_json("explain", pod)["phases"].get("main")


def require_drained(pods, shared):
    names = [pod.name for pod in pods.values()]
    pods["none"].kubectl("delete", "pod", *names)
    for kind, pod in pods.items():
        lines = [line.split() for line in (shared[1] / pod.name).read_text().splitlines()]
        times = {word: float(time) for word, time in lines}
        assert list(times) == ["hook", "signal", "alive"][kind == "none" :], pod.story()
        # The hook's own time counts, and the kubelet counts in whole seconds.
        assert times["alive"] - min(times.values()) > GRACE - 1.5, kind
        assert "(Interrupted)" in pod.event(*expect.CAPTURE_ENDED)["message"]
        assert "FailedPreStopHook" not in [event["reason"] for event in pod.events(None)]


@pytest.fixture
def many_at_once():
    with cluster.configured("warmpod", capture={"concurrency": 4}):
        yield


@pytest.mark.slow
def test_deleted_behind_the_gate(namespace, shared):
    pods = start_all(namespace, shared)
    for pod in pods.values():
        pod.event("SnapshotMiss")
        cluster.wait_for(lambda p=pod: listens(p), "a listener")
        assert phase(pod) == "Gated"

    require_drained(pods, shared)


def listens(pod):
    return pod.container().get("started") and f":{PORT:04X} " in pod.execute("cat", "/proc/net/tcp")


@pytest.mark.slow
def test_deleted_while_frozen(namespace, shared, many_at_once):
    with cluster.delayed("checkpoint", 8):
        pods = start_all(namespace, shared)
        # The pauses must overlap, and the kubelet can start one pod much later than the others.
        for pod in pods.values():
            cluster.wait_for(lambda p=pod: listens(p), "a listener")
        for pod in pods.values():
            pod.execute("touch", "/tmp/go")
        logs = [
            cluster.path(f"/run/warmpod/containers/{pod.container_id}/wrapper.log")
            for pod in pods.values()
        ]
        cluster.wait_for(
            lambda: all("capture: dump" in log.read_text() for log in logs), "the dumps"
        )
        assert phase(pods["exec"]) == "Paused"

        require_drained(pods, shared)
