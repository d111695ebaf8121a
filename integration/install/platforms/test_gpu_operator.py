"""As NVIDIA's toolkit does: it writes containerd's whole config to a drop-in, and deletes it."""

import pytest
import tomlkit

from integration import cluster, expect
from integration.machine import platforms
from warmpod.api import toml

DROP_IN = "/etc/containerd/conf.d/99-nvidia.toml"
PLUGIN = "io.containerd.grpc.v1.cri"


def is_reconciled():
    is_idle = cluster.run("systemctl", "is-active", "warmpod-reconcile.service", check=False)
    drift = cluster.run("warmpod", "reconcile", "--dry-run").stdout
    return is_idle.stdout == "inactive\n" and "No file needs to change" in drift


@pytest.mark.usefixtures("program")
def test_gpu_operator(namespace):
    cluster.run("mv", "/etc/containerd/conf.d/cri.toml", "/etc/containerd/config.toml")
    cluster.run("warmpod", "install", "--skip-checks")
    _, first = expect.cloned(namespace, cluster.template("plain"))
    binary = "/usr/local/nvidia/toolkit/nvidia-container-runtime"
    cluster.run("install", "-D", "/opt/src/integration/standin/nvidia-container-runtime", binary)
    table = toml.loads(cluster.run("containerd", "config", "dump").stdout)["plugins"][PLUGIN]
    runtimes = table["containerd"]["runtimes"]
    runtimes["nvidia"] = runtimes["runc"] | {"options": {"BinaryName": binary}}
    handler = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    namespace.apply({**handler, "metadata": {"name": "nvidia"}})

    platforms.write(DROP_IN, tomlkit.dumps({"version": 2, "plugins": {PLUGIN: table}}))
    cluster.run("systemctl", "restart", "containerd")

    cluster.wait_for(is_reconciled, "the handler's copy", 90, 1)
    _, second = platforms.main_job(namespace, env={"A": "b"}, pod={"runtimeClassName": "nvidia"})

    cluster.path(DROP_IN).unlink()
    cluster.run("systemctl", "restart", "containerd")

    cluster.wait_for(is_reconciled, "the drift to be mended", 90, 1)
    for pod in (first, second):
        cluster.wait_until_kubelet_reconnects(pod)
        assert pod.restarts == 0
    cluster.run("sh", "-c", "pkill -KILL -f '[/]app/plain.py'")
    assert second.ready(restarts=1).get("/health")
    assert "NodeReconciled" in cluster.kubectl("get", "events")
