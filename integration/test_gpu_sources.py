"""However a pod gets its GPUs, a replica has what a cold start with those GPUs would have."""

import pytest

from integration import cluster, expect
from integration.gpus import QUICK_INIT, column, give_next, on_gpus
from integration.standin import build
from integration.standin.device_plugin import DRA_DRIVER

pytestmark = pytest.mark.usefixtures("driver_faults")

PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
RUNTIME_CLASS = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}


def behind_nvidia(namespace, **more):
    namespace.apply({**RUNTIME_CLASS, "metadata": {"name": "nvidia"}})
    return on_gpus(2, pod={"runtimeClassName": "nvidia"}, **more)


def with_claim(namespace):
    def resource(kind, **spec):
        metadata = {"name": "stand-in"}
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": kind,
            "metadata": metadata,
            "spec": spec,
        }

    request = {"name": "gpus", "exactly": {"deviceClassName": "stand-in"}}
    namespace.apply(
        resource("DeviceClass"),
        resource("ResourceClaimTemplate", spec={"devices": {"requests": [request]}}),
        resource(
            "ResourceSlice",
            driver=DRA_DRIVER,
            nodeName="node",
            pool={"name": "node", "generation": 1, "resourceSliceCount": 1},
            devices=[{"name": f"gpu-{number}"} for number in range(16)],
        ),
    )
    claim = {"name": "gpus", "resourceClaimTemplateName": "stand-in"}
    resources = {"claims": [{"name": "gpus"}]}
    pod = {"resourceClaims": [claim]}
    return cluster.template("gpu_user", "1", env=QUICK_INIT, resources=resources, pod=pod)


def seen_by(pod, has_hooks):
    routes = ["/gpu_files", "/allowed", "/visible"]
    routes += [f"/read?path={PROFILE}", "/read?path=/proc/misc"] if has_hooks else []
    return {route: pod.get(route) for route in routes} | {"gpus": sorted(column(pod, "gpu"))}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "source", ["nodes", "envvar", "volume-mounts", "cdi-annotations", "cdi-cri", "dra"]
)
def test_replica_has_its_own_gpus_and_no_others(namespace, source):
    makers = {"envvar": behind_nvidia, "volume-mounts": behind_nvidia, "dra": with_claim}
    pod = makers.get(source, lambda _: on_gpus(2))(namespace)
    if source == "cdi-cri":
        pod["spec"]["containers"][0]["securityContext"] = {"readOnlyRootFilesystem": True}
    give_next([0, 1], source)
    donor = expect.captured(namespace.start(pod))
    give_next([1, 12], source)

    replica = expect.restored(namespace.start(pod))

    assert column(replica, "bytes") == column(donor, "bytes")
    assert replica.get("/allowed") == [1, 12]
    cold = namespace.start({**pod, "metadata": {}}).ready()
    assert seen_by(replica, source != "nodes") == seen_by(cold, source != "nodes")


@pytest.mark.slow
def test_failed_restore_behind_the_nvidia_runtime_starts_cold_with_its_gpus(
    namespace, driver_faults
):
    pod = behind_nvidia(namespace)
    give_next([0, 1], "envvar")
    expect.captured(namespace.start(pod))
    give_next([2, 3], "envvar")
    (driver_faults / "restore-fails").touch()

    cold = expect.fell_back(namespace.start(pod), "GpuFailed")

    assert sorted(column(cold, "gpu")) == cold.get("/allowed") == [2, 3]


def test_variable_alone_gives_a_replica_no_gpu(namespace):
    pod = cluster.template("gpu_user", "0", env={"NVIDIA_VISIBLE_DEVICES": "all"})

    _, replica = expect.cloned(namespace, pod)

    assert replica.get("/allowed") == replica.get("/gpu_files") == []


def test_legacy_mode_starts_cold_and_names_the_setting(namespace):
    config = cluster.path("/etc/nvidia-container-runtime/config.toml")
    config.write_text(build.TOOLKIT_CONFIG.replace('"cdi"', '"legacy"'))
    give_next([0, 1], "envvar")
    try:
        pod = namespace.start(behind_nvidia(namespace, program="plain"))
        expect.missed(pod, "GpuUnsupported", 'mode = "auto"')
    finally:
        config.write_text(build.TOOLKIT_CONFIG)
