"""The GPU path, through the real cuda-bindings and pynvml, against the stand-in driver."""

import json
import tarfile

import pytest

from integration import cluster, expect
from integration.cluster import template
from integration.node import paths

pytestmark = pytest.mark.usefixtures("driver_faults")


def on_gpus(count=1, processes=1, limits=None, **more):
    resources = {"limits": {"nvidia.com/gpu": count, **(limits or {})}}
    return template("gpu_user", str(processes), resources=resources, **more)


def column(pod, name):
    return [device[name] for device in pod.get("/devices")]


@pytest.mark.parametrize(("count", "processes"), [(1, 1), (3, 4)])
def test_device_memory_is_read_back_on_other_gpus(namespace, count, processes):
    donor, replica = expect.cloned(namespace, on_gpus(count, processes))

    assert column(replica, "bytes") == column(donor, "bytes")
    assert len(set(column(replica, "bytes"))) == count * processes
    own = sorted(set(column(replica, "gpu")))
    assert not set(own) & set(column(donor, "gpu"))
    assert replica.get("/nodes") == [f"/dev/nvidia{minor}" for minor in own]
    assert sorted(int(uuid[-1]) for uuid in replica.get("/visible").split(",")) == own


def test_container_with_a_gpu_is_chosen_over_the_first(namespace):
    pod = on_gpus()
    main = pod["spec"]["containers"][0]
    first = {"name": "first", "image": main["image"], "imagePullPolicy": "Never"}
    pod["spec"]["containers"].insert(0, {**first, "command": ["sleep", "1d"]})

    expect.captured(namespace.start(pod))

    assert [snapshot["container"] for snapshot in namespace.snapshots()] == ["main"]


@pytest.mark.parametrize(
    "fault", ["lock-fails", "checkpoint-fails", "lock-never-returns", "checkpoint-never-returns"]
)
def test_failed_capture_leaves_the_process_running_and_unlocked(namespace, driver_faults, fault):
    (driver_faults / fault).touch()

    pod = expect.not_captured(namespace.start(on_gpus(processes=2)), "GpuFailed")

    assert len(pod.get("/devices")) == 2
    assert namespace.snapshots() == []


@pytest.mark.parametrize("fault", ["checkpoint-hangs", "restore-fails"])
def test_donor_that_cannot_get_its_gpu_back_is_restarted(namespace, driver_faults, fault):
    (driver_faults / fault).touch()
    pod = namespace.start(on_gpus())

    assert "GpuStuck" in pod.event("SnapshotNotCaptured")["message"]

    (driver_faults / fault).unlink()
    assert pod.ready(restarts=1).get("/devices")


@pytest.mark.parametrize("fault", ["restore-fails", "restore-hangs", "unlock-fails"])
def test_failed_gpu_restore_gives_a_cold_start(namespace, driver_faults, fault):
    donor = expect.captured(namespace.start(on_gpus()))
    (driver_faults / fault).touch()

    cold = expect.fell_back(namespace.start(on_gpus()), "GpuFailed")

    assert column(cold, "bytes") != column(donor, "bytes")


def test_full_gpu_or_another_driver_starts_cold_and_keeps_the_snapshot(namespace, driver_faults):
    expect.captured(namespace.start(on_gpus()))

    (driver_faults / "memory-is-full").touch()
    expect.fell_back(namespace.start(on_gpus()), "GpuFull")
    (driver_faults / "driver-is-newer").touch()
    expect.captured(expect.missed(namespace.start(on_gpus()), "HostDiffers", "driver is 581"))

    assert [snapshot["state"] for snapshot in namespace.snapshots()] == ["ready", "ready"]


def test_capture_that_would_pass_the_memory_limit_is_skipped(namespace):
    pod = on_gpus(limits={"memory": "200Mi"}, env={"MEBIBYTES": "300"})

    assert expect.not_captured(namespace.start(pod), "MemoryLimit", "Raise").get("/devices")


def test_kubelets_checkpoint_api_gives_an_archive_with_gpu_state(namespace):
    _, pod = expect.cloned(namespace, on_gpus(env={"MEBIBYTES": "64"}))
    before = pod.get("/devices")

    url = f"/api/v1/nodes/node/proxy/checkpoint/{pod}/main"
    (archive,) = json.loads(cluster.kubectl("create", "--raw", url, "-f", "-", stdin=""))["items"]

    shown = cluster.run("checkpointctl", "show", archive).stdout
    assert "main" in shown and cluster.images.PYTHON in shown
    assert (
        "python3" in cluster.run("checkpointctl", "inspect", "--ps-tree", "--stats", archive).stdout
    )
    with tarfile.open(cluster.path(archive)) as tar:
        gpu = json.load(tar.extractfile("warmpod.json"))["gpu"]
        pages = sum(entry.size for entry in tar if "pages-" in entry.name)
    assert (len(gpu["pids"]), gpu["memory"]) == (1, 64 << 20)
    assert pages > 64 << 20
    assert pod.get("/devices") == before
    assert pod.restarts == 0
    cluster.path(archive).unlink()


def test_stand_in_passes_the_checks_that_a_real_gpu_must(driver_faults):
    code = "import sys; from integration import driver_checks as c; sys.exit(c.run(sys.argv[1:]))"
    subject = ["python3", f"{cluster.WORKLOADS}/gpu_digest.py"]

    def check():
        return cluster.run(
            "env", "-C", paths.INSIDE_REPO, "python3", "-Bc", code, *subject, check=False
        )

    assert "All checks passed" in (done := check()).stdout, done.stdout + done.stderr
    (driver_faults / "restore-fails").touch()
    assert check().returncode == 1
