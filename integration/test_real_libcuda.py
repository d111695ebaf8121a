"""warmpod against NVIDIA's own libcuda, which answers checkpoint calls without a GPU.

NVML and the device nodes are still the fake's.
"""

import json

import pytest

from integration import cluster, expect, gpus
from integration.node import paths
from integration.standin.device_plugin import LIBRARY_FOLDER

pytestmark = pytest.mark.usefixtures("driver_faults")

NO_GPU = 100


def with_library(release, **more):
    """A pod whose image has this libcuda, as NVIDIA's CUDA images have one."""
    folder = gpus.real_image(release)[0] + LIBRARY_FOLDER
    env = {"LIBCUDA": "/usr/local/cuda/compat/libcuda.so.1", "HOLDS": "/dev/nvidia-uvm"}
    volumes = [("/usr/local/cuda/compat", cluster.host_path(folder))]
    return gpus.on_gpus(program="real_cuda", env=env, volumes=volumes, **more)


def install(release):
    root, version = gpus.real_image(release)
    gpus.install_driver(version, root)


def pid_of(pod):
    rows = map(str.split, cluster.run("ctr", "-n", "k8s.io", "task", "ls").stdout.splitlines())
    return next(int(row[1]) for row in rows if row[0] == pod.container_id)


def ask(release, pod, *questions):
    script = f"{paths.INSIDE_REPO}/integration/standin/ask.py"
    root = gpus.real_image(release)[0]
    return json.loads(cluster.run("python3", "-IB", script, root, pid_of(pod), *questions).stdout)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("release", ["575", "595"])
def test_calls_are_understood_by_the_same_version(namespace, release):
    pod = namespace.start(with_library(release, annotations={})).ready()

    answers = ask(
        release, pod, "callable_pids", "park", "restore_with_a_map", "abandon_a_lock", "unwind"
    )

    assert answers["callable_pids"] == [pid_of(pod)]
    assert answers["park"].startswith("GpuFailed: cuCheckpointProcessLock gave error 801")
    # 575 has no maps, and refuses the arguments. 595 gets as far as the process's state.
    assert answers["restore_with_a_map"] == {"575": 1, "595": 401}[release]
    assert "did not return within 1 s" in answers["abandon_a_lock"]
    assert answers["unwind"] == "running"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("nodes", "pods"), [("575", "595"), ("595", "575")])
def test_no_call_is_made_to_another_version(namespace, nodes, pods):
    pod = namespace.start(with_library(pods, annotations={})).ready()
    before = pod.get("/descriptors")

    answers = ask(nodes, pod, "survey", "callable_pids")

    assert f"has loaded libcuda {pods}." in answers["survey"]
    assert f"the node's driver is {nodes}." in answers["survey"]
    assert answers["callable_pids"] == []
    assert pod.get("/descriptors") <= before + 1


def test_process_is_captured_and_restored_and_its_thread_still_answers(namespace):
    install("595")
    gpus.give_next([3], "cdi-cri")
    donor = expect.captured(namespace.start(pod := gpus.on_gpus(program="real_cuda")))
    gpus.give_next([8], "cdi-cri")

    replica = expect.restored(namespace.start(pod))

    assert (replica.get("/birth"), replica.get("/result")) == (donor.get("/birth"), NO_GPU)
    for each in (donor, replica):
        answers = ask("595", each, "callable_pids", "survey", "park", "unwind")
        assert (answers["callable_pids"], answers["survey"]) == ([pid_of(each)], [])
        assert ("error 801" in answers["park"], answers["unwind"]) == (True, "running")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("release", "words"),
    [("575", "has loaded libcuda 575.57.08 from '/usr/local/cuda/compat/"), ("595", "error 801")],
)
def test_pod_whose_image_has_its_own_libcuda_runs_on(namespace, release, words):
    install("595")

    pod = expect.not_captured(namespace.start(with_library(release)), "GpuUnsupported", words)

    assert (pod.get("/result"), pod.get("/descriptors") < 20) == (NO_GPU, True)
