import json
import os

import pytest

from warmpod.api.annotations import Annotations, Mode
from warmpod.api.errors import SnapshotError
from warmpod.api.probes import Probe, Protocol
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import handlers
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.shim import wrapper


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
