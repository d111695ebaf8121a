"""What the driver could not do is found out before it is asked, and costs the pod nothing."""

import subprocess

import pytest

from integration import cluster, expect, gpus
from integration.gpus import column, give_next, on_gpus
from integration.node import paths
from integration.node.lifecycle import NODE_EXEC
from integration.standin import build
from integration.standin.device_plugin import DRIVER_ROOT, LIBRARY_FOLDER
from tests.engine_outlines import write_outlines

pytestmark = pytest.mark.usefixtures("driver_faults")


@pytest.fixture
def no_checkpoint(driver_faults):
    """A pod whose checkpoint is tried all the same gets restarted."""
    (driver_faults / "checkpoint-fails").touch()


@pytest.mark.parametrize(("file", "words"), [("mig-is-on", "MIG"), ("mps-is-on", "MPS")])
def test_gpu_that_cannot_be_saved_starts_cold(namespace, driver_faults, file, words):
    (driver_faults / file).touch()

    assert expect.missed(namespace.start(on_gpus()), "GpuUnsupported", words).get("/devices")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"USES": "managed"}, ["'worker'", "64.0 MiB of managed"]),
        ({"USES": "gdrdrv"}, ["'worker'", "/dev/gdrdrv", "turn GDRCopy off"]),
        ({"HELPER": "forked"}, ["'pt_data_worker'", "forked after CUDA started", "spawn"]),
        ({"HELPER": "nvml"}, ["'helper'", "/dev/nvidiactl", "nvmlShutdown"]),
        ({"HELPER": "stopped"}, ["'helper'", "is stopped"]),
        ({"HELPER": "no-gpu"}, ["'helper'", "error 801", "cuInit fail"]),
    ],
    ids=lambda value: next(iter(value.values())) if isinstance(value, dict) else "",
)
def test_process_that_cannot_be_saved_is_named_with_the_fix(namespace, no_checkpoint, env, words):
    pod = expect.not_captured(namespace.start(on_gpus(env=env)), "GpuUnsupported", *words)

    assert pod.get("/devices")


@pytest.mark.slow
@pytest.mark.parametrize(("helper", "result"), [("no-context", 0), ("bad-job", 304)])
def test_helper_process_without_a_context_is_restored_and_counts_for_nothing(
    namespace, helper, result
):
    gpus.install_driver(build.WITH_JOBS)
    give_next([4])
    neighbour = on_gpus(env={"MEBIBYTES": "1500"}, annotations={})
    namespace.start(neighbour).ready()

    donor, replica = expect.cloned(
        namespace, on_gpus(limits={"memory": "300Mi"}, env={"HELPER": helper})
    )

    assert replica.get("/helpers_result") == result
    assert column(replica, "bytes") == column(donor, "bytes")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("version", "uses", "sharing", "words"),
    [
        (build.WITH_JOBS, "export", "", "warmpod.io/gpu-sharing"),
        (build.WITH_JOBS, "nccl multicast", "ipc", "NCCL_NVLS_ENABLE=0"),
        (build.VERSION, "ipc", "", "warmpod.io/gpu-sharing"),
        (build.VERSION, "ipc", "ipc", "install driver 610"),
    ],
)
def test_sharing_that_is_not_known_to_be_saved_skips_the_capture(
    namespace, version, uses, sharing, words
):
    gpus.install_driver(version)
    pod = namespace.start(on_gpus(2, 2, env={"USES": uses}, sharing=sharing))

    assert expect.not_captured(pod, "GpuUnsupported", "'unlucky'", words).get("/devices")


@pytest.mark.slow
def test_engine_on_several_gpus_is_captured_only_if_its_adapter_vouches_for_it(namespace, shared):
    gpus.install_driver(build.WITH_JOBS)
    inside, folder = shared
    write_outlines(folder / "known", "0.35.1")
    write_outlines(folder / "newer", "0.99.0")
    first = "from vllm.engine.arg_utils import EngineArgs as E\n"
    first += "config = E(tensor_parallel_size=2).create_engine_config()"

    def engine(version, uses, **env):
        env |= {"FIRST": first, "PYTHONPATH": f"/engines/{version}", "USES": uses}
        return on_gpus(2, 2, env=env, sharing="", volumes=[("/engines", cluster.host_path(inside))])

    donor, replica = expect.cloned(namespace, engine("known", "nccl ipc"))
    exporting = namespace.start(engine("known", "nccl export", VLLM_ALLREDUCE_USE_SYMM_MEM="1"))
    unknown = namespace.start(engine("newer", "nccl export"))

    assert column(replica, "bytes") == column(donor, "bytes")
    expect.not_captured(exporting, "GpuUnsupported", "(pid 1)", "VLLM_ALLREDUCE_USE_SYMM_MEM=1")
    expect.not_captured(unknown, "GpuUnsupported", "cannot tell")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["libcuda.so.595.45.04", f"libcuda.so.{build.VERSION}"])
def test_images_own_libcuda_of_another_version_skips_the_capture(namespace, shared, name):
    inside, folder = shared
    library = cluster.path(f"{gpus.image('595.45.04')}{LIBRARY_FOLDER}/libcuda.so.1")
    (folder / name).write_bytes(library.read_bytes())
    volumes = [("/usr/local/cuda/compat", cluster.host_path(inside))]
    pod = on_gpus(env={"LIBCUDA": f"/usr/local/cuda/compat/{name}"}, volumes=volumes)

    words = ["'worker'", "libcuda 595.45.04", f"driver is {build.VERSION}", "from the image"]
    assert expect.not_captured(namespace.start(pod), "GpuUnsupported", *words).get("/devices")


@pytest.mark.slow
def test_images_own_copy_of_the_nodes_libcuda_is_restored(namespace, shared):
    inside, folder = shared
    library = cluster.path(f"{DRIVER_ROOT}{LIBRARY_FOLDER}/libcuda.so.1")
    (folder / "libcuda.so").write_bytes(library.read_bytes())
    pod = on_gpus(env={"LIBCUDA": "/own/libcuda.so"}, volumes=[("/own", cluster.host_path(inside))])

    donor, replica = expect.cloned(namespace, pod)

    assert column(replica, "bytes") == column(donor, "bytes")


@pytest.mark.slow
def test_work_that_never_ends_on_the_gpu_skips_the_capture(namespace):
    pod = namespace.start(on_gpus(env={"USES": "busy"}))

    assert expect.not_captured(pod, "GpuFailed", "'worker'", "did not finish").get("/devices")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "words"),
    [("cuMemcpyDtoH_v2", "has run into a uprobe"), ("cuMemCreate", "has a uprobe set in")],
)
def test_uprobe_on_libcuda_skips_the_capture(namespace, shared, no_checkpoint, function, words):
    inside, folder = shared
    waiting = "sh -c 'until [ -e /shared/probed ]; do sleep 0.05; done'"
    annotations = {**cluster.AUTO, "warmpod.io/before-capture": f"exec {waiting}"}
    volumes = [("/shared", cluster.host_path(inside))]
    pod = namespace.start(on_gpus(annotations=annotations, volumes=volumes))
    hook = cluster.wait_for(
        lambda: cluster.run("pgrep", "-f", "^sh -c until", check=False).stdout, "the hook"
    )
    (worker,) = cluster.run("pgrep", "-x", "worker", "--ns", hook.split()[0]).stdout.split()
    library = f"{DRIVER_ROOT}{LIBRARY_FOLDER}/libcuda.so.1"
    script = f"{paths.INSIDE_REPO}/integration/standin/uprobe.py"
    command = [NODE_EXEC, "python3", "-B", script, worker, library, function]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tracer:
        assert tracer.stdout.readline() == b"set\n"
        inside_pod = "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/devices')"
        cluster.run("nsenter", f"--target={worker}", "--net", "python3", "-c", inside_pod)
        (folder / "probed").touch()
        expect.not_captured(pod, "DumpFailed", "'worker'", words, "GPU monitoring")

    assert pod.get("/devices")


def test_one_full_gpu_starts_cold_and_keeps_the_snapshot(namespace, driver_faults):
    expect.captured(namespace.start(on_gpus(2)))
    give_next([12, 13])
    (driver_faults / "full-gpu").write_text("13")

    expect.fell_back(namespace.start(on_gpus(2)), "GpuFull", "00000000000d")

    assert [snapshot["state"] for snapshot in namespace.snapshots()] == ["ready"]


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["container", "pod"])
def test_capture_that_would_pass_a_memory_limit_is_skipped_where_nothing_is_lent(namespace, whose):
    limit = {"memory": "200Mi"}
    where = {"container": {"limits": limit}, "pod": {"pod": {"resources": {"limits": limit}}}}
    pod = on_gpus(env={"MEBIBYTES": "300"}, **where[whose])

    with cluster.configured("warmpod", gpu={"max_loan": "100Mi"}):
        cold = expect.not_captured(
            namespace.start(pod), "MemoryLimit", "max_loan allows 100", "Raise"
        )

    assert cold.get("/devices")
