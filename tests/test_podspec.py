import json
import os

import pytest

from warmpod.api.annotations import Annotations, Mode
from warmpod.api.errors import SnapshotError
from warmpod.api.probes import Probe, Protocol
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.cri_proxy.serving import handlers
from warmpod.shim.starting import wrapper


def pod(*containers, **more):
    return PodSpec({"spec": {"containers": list(containers), **more}})


def test_gpu_containers_are_chosen_else_the_first_and_never_an_init_container():
    gpu = {"name": "gpu", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    auto = Annotations(Mode.AUTO)

    assert pod({"name": "first"}, gpu).chosen(auto) == ["gpu"]
    assert pod({"name": "first"}, {"name": "second"}, initContainers=[gpu]).chosen(auto) == [
        "first"
    ]
    with pytest.raises(SnapshotError, match="not one of the pod's ordinary containers"):
        pod({"name": "first"}, initContainers=[gpu]).chosen(
            Annotations(Mode.AUTO, containers=("gpu",))
        )


def test_readiness_probe_is_used_else_the_startup_probe_and_never_another_host():
    ports = [{"name": "web", "containerPort": 81}]
    startup = {"name": "c", "ports": ports, "startupProbe": {"tcpSocket": {"port": "web"}}}
    here = {"readinessProbe": {"httpGet": {"path": "up", "port": 80}}}
    elsewhere = {"readinessProbe": {"httpGet": {"host": "example.test", "port": 80}}}

    assert pod(startup | here).readiness("c") == Probe(Protocol.HTTP, 80, "/up", timeout=1)
    assert pod(startup | elsewhere).readiness("c") == Probe(Protocol.TCP, 81, timeout=1)


def test_pod_is_routed_only_to_a_true_twin(node):
    wrapper.install(node)
    ours = {"BinaryName": node.wrapper_for("runc"), "SystemdCgroup": True}

    def twin(options, default="runc", features=None):
        runtimes = {
            "runc": {"options": {"SystemdCgroup": True}},
            "nvidia": {"options": {"BinaryName": "/usr/bin/nvidia-container-runtime"}},
            "warmpod": {"options": options},
        }
        config = {"containerd": {"defaultRuntimeName": default, "runtimes": runtimes}}
        known = [{"name": "", "features": features}, {"name": "warmpod"}]
        status = cri.StatusResponse(info={"config": json.dumps(config)}, runtime_handlers=known)
        try:
            return handlers.routed("", status, node)
        except SnapshotError as refusal:
            return refusal.detail

    assert twin(ours) == "warmpod"
    assert "SystemdCgroup" in twin(ours | {"SystemdCgroup": False})
    assert "needs BinaryName" in twin(ours | {"BinaryName": "runc"})
    assert "nvidia-container-runtime" in twin(ours, default="nvidia")
    assert "needs a restart" in twin(ours, features={"user_namespaces": True})
    os.unlink(node.wrapper_for("runc"))
    assert "is missing" in twin(ours)


def test_default_container_is_chosen_unless_another_has_the_gpu():
    def chosen(default, *containers):
        marked = {"annotations": {"kubectl.kubernetes.io/default-container": default}}
        spec = PodSpec({"metadata": marked, "spec": {"containers": list(containers)}})
        return spec.chosen(Annotations(Mode.AUTO))

    gpu = {"name": "gpu", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    assert chosen("server", {"name": "proxy"}, {"name": "server"}) == ["server"]
    assert chosen("gone", {"name": "proxy"}, {"name": "server"}) == ["proxy"]
    assert chosen("proxy", {"name": "proxy"}, gpu) == ["gpu"]


def test_sidecars_probe_counts_only_together_with_the_containers_own_port():
    ports = [{"containerPort": 9090, "name": "metrics"}, {"containerPort": 8000}]
    mesh = {"name": "mesh", "readinessProbe": {"httpGet": {"port": 15021}}}

    signal = pod({"name": "c", "ports": ports}, mesh).ready_signal("c", Annotations(Mode.AUTO))

    assert (signal.probe.port, signal.ports) == (15021, (8000,))


@pytest.mark.parametrize(
    ("kind", "name", "controller"),
    [
        ("ReplicaSet", "llm-7d4b", "Deployment/llm"),
        ("Job", "nightly-29123456", "Job/nightly"),
        ("StatefulSet", "llm", "StatefulSet/llm"),
        ("Node", "gpu-1", ""),
    ],
)
def test_controller_is_the_same_through_rollouts(kind, name, controller):
    owner = {"kind": kind, "name": name, "controller": True}
    metadata = {"ownerReferences": [owner], "labels": {"pod-template-hash": "7d4b"}}

    assert PodSpec({"metadata": metadata, "spec": {"containers": []}}).controller == controller


def test_only_an_init_container_that_restarts_is_a_sidecar():
    always = {"restartPolicy": "Always"}
    alone = pod({"name": "main", **always})
    beside = pod({"name": "main"}, initContainers=[{"name": "proxy", **always}])

    assert (alone.has_company, beside.has_company) == (False, True)
