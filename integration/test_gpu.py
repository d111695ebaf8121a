"""The GPU path, through the real cuda-bindings and pynvml, against the stand-in driver."""

import json
import tarfile

import pytest

from integration import cluster, expect
from integration.gpus import column, give_next, on_gpus
from integration.node import paths

pytestmark = pytest.mark.usefixtures("driver_faults")


@pytest.fixture
def one_of_eight_fails(driver_faults):
    (driver_faults / "faults-are-picky").touch()
    return on_gpus(8, 8)


def test_eight_processes_on_eight_gpus_are_restored_onto_a_permuted_set(namespace):
    give_next(range(8))
    donor = expect.captured(namespace.start(on_gpus(8, 8)))
    give_next(own := [11, 4, 9, 6, 5, 10, 7, 8])

    replica = expect.restored(namespace.start(on_gpus(8, 8)))

    assert column(replica, "bytes") == column(donor, "bytes")
    assert len(set(column(replica, "bytes"))) == 64
    # The order of the stand-in's bus. Some GPUs are in both sets, at other places.
    assert column(donor, "gpu") == [3, 2, 7, 1, 6, 0, 5, 4] * 8
    assert column(replica, "gpu") == [8, 7, 6, 11, 5, 10, 4, 9] * 8
    assert replica.get("/allowed") == sorted(own)
    assert [int(uuid[-2:], 16) for uuid in replica.get("/visible").split(",")] == own


def test_processes_that_share_gpu_memory_are_restored_with_a_job_file_each(
    namespace, driver_faults
):
    (driver_faults / "driver").write_text("610")
    (driver_faults / "copy-milliseconds").write_text("50")
    pod = on_gpus(2, 3, env={"USES": "ipc nccl"}, securityContext={"runAsUser": 1000})
    donor = expect.captured(namespace.start(pod))

    replicas = [expect.restored(replica) for replica in namespace.start_many(pod, 2)]

    seen = column(donor, "bytes")
    assert seen[5] == seen[0], "the second process reads the first one's memory"
    assert [column(replica, "bytes") for replica in replicas] == [seen, seen]


def test_job_file_of_nvidia_snapshots_launcher_is_used(namespace, driver_faults):
    (driver_faults / "driver").write_text("610")
    annotations = {**cluster.AUTO, "warmpod.io/ready": "control-dir"}
    script = """export CUDA_CHECKPOINT_JOB_FILE=/snapshot-control/cuda-checkpoint-job
        printf 'job\\0' >$CUDA_CHECKPOINT_JOB_FILE
        python3 /app/gpu_user.py 2 &
        until grep -q :1F40 /proc/net/tcp; do sleep 0.1; done
        touch /snapshot-control/ready-for-snapshot
        wait"""
    pod = on_gpus(annotations=annotations, env={"USES": "ipc"}, command=["sh", "-c", script])

    donor, replica = expect.cloned(namespace, pod)

    assert column(replica, "bytes") == column(donor, "bytes")
    assert replica.get("/read?path=/snapshot-control/cuda-checkpoint-job") == "job\0"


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
def test_failed_capture_of_one_process_leaves_all_running_and_unlocked(
    namespace, driver_faults, one_of_eight_fails, fault
):
    (driver_faults / fault).touch()

    pod = expect.not_captured(namespace.start(one_of_eight_fails), "GpuFailed")

    assert len(set(column(pod, "bytes"))) == 64
    assert namespace.snapshots() == []


@pytest.mark.parametrize("fault", ["checkpoint-hangs", "restore-fails", "unlock-fails"])
def test_donor_that_cannot_get_a_gpu_back_is_restarted(
    namespace, driver_faults, one_of_eight_fails, fault
):
    (driver_faults / fault).touch()
    pod = namespace.start(one_of_eight_fails)

    assert "GpuStuck" in pod.event("SnapshotNotCaptured")["message"]

    (driver_faults / fault).unlink()
    assert pod.ready(restarts=1).get("/devices")


@pytest.mark.parametrize(
    "fault", ["restore-fails", "restore-hangs", "unlock-fails", "unlock-hangs"]
)
def test_failed_gpu_restore_of_one_process_gives_a_cold_start(
    namespace, driver_faults, one_of_eight_fails, fault
):
    donor = expect.captured(namespace.start(one_of_eight_fails))
    (driver_faults / fault).touch()

    cold = expect.fell_back(namespace.start(one_of_eight_fails), "GpuFailed")

    assert not set(column(cold, "bytes")) & set(column(donor, "bytes"))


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

    (driver_faults / "driver").write_text("610")
    assert "All checks passed" in (done := check()).stdout, done.stdout + done.stderr
    assert "skip" not in done.stdout
    (driver_faults / "restore-fails").touch()
    assert check().returncode == 1
