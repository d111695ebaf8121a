"""The GPU path, through the real cuda-bindings and pynvml, against the fake driver."""

import json
import tarfile

import pytest

from integration import cluster, expect, gpus
from integration.gpus import column, give_next, on_gpus
from integration.standin import build
from integration.standin.device_plugin import LIBRARY_FOLDER

pytestmark = pytest.mark.usefixtures("driver_faults")


@pytest.fixture
def one_of_eight_fails(driver_faults):
    (driver_faults / "faults-are-picky").touch()
    return on_gpus(8, 8)


def test_pod_with_only_the_annotation_is_restored_onto_another_gpu_of_a_gpu_operator_node(
    namespace,
):
    """Nothing is made easy: cuInit takes seconds, and the toolkit adds the GPU by CDI."""
    everywhere = ["find", "/usr", "/etc", "/run/nvidia", "/opt/warmpod", "-name", "libcuda.so.*.*"]
    assert cluster.run(*everywhere).stdout.split() == [
        f"/run/nvidia/driver{LIBRARY_FOLDER}/libcuda.so.{build.VERSION}"
    ]
    resources = {"limits": {"nvidia.com/gpu": 1}}
    env = {"USES": "pinned nvml", "MEBIBYTES": "64"}
    pod = cluster.template("gpu_user", "1", resources=resources, env=env)
    assert pod["metadata"]["annotations"] == {"warmpod.io/snapshot": "auto"}
    give_next([2], "cdi-cri")
    donor = expect.captured(namespace.start(pod))
    give_next([9], "cdi-cri")

    replica = expect.restored(namespace.start(pod))

    assert column(replica, "bytes") == column(donor, "bytes")
    assert (column(donor, "gpu"), column(replica, "gpu")) == ([2], [9])
    (snapshot,) = namespace.snapshots()
    assert cluster.warmpod_json("inspect", snapshot["id"])["memory"]["zero"] > 60 << 20


@pytest.mark.slow
@pytest.mark.parametrize("landing", ["shared", "memfd", "read-only"])
def test_gpu_state_comes_back_from_any_kind_of_mapping(namespace, driver_faults, landing):
    number = ["private", "shared", "memfd", "read-only"].index(landing)
    (driver_faults / "landing").write_text(str(number))

    donor, replica = expect.cloned(namespace, on_gpus(env={"MEBIBYTES": "8"}))

    assert column(replica, "bytes") == column(donor, "bytes")


@pytest.mark.slow
def test_gpu_that_a_process_does_not_use_is_in_the_map_too(namespace):
    pod = on_gpus(2, env={"USES": "first-gpu"})
    give_next([0, 1])
    donor = expect.captured(namespace.start(pod))
    give_next([2, 3])

    assert column(expect.restored(namespace.start(pod)), "bytes") == column(donor, "bytes")


@pytest.mark.slow
def test_replica_gets_this_nodes_number_for_the_uvm_device(namespace):
    dev = cluster.path("/dev")
    try:
        build.device_nodes(dev, uvm=(122, 0))
        donor = expect.captured(namespace.start(on_gpus()))
        build.device_nodes(dev, uvm=(123, 0))
        replica = expect.restored(namespace.start(on_gpus()))
    finally:
        build.device_nodes(dev)

    assert (donor.get("/uvm_major"), replica.get("/uvm_major")) == (122, 123)
    assert column(replica, "bytes") == column(donor, "bytes")


@pytest.mark.slow
def test_empty_job_variable_asks_for_no_job_and_never_reaches_the_driver(namespace):
    gpus.install_driver(build.WITH_JOBS)
    pod = on_gpus(1, 2, env={"CUDA_CHECKPOINT_JOB_FILE": ""}, sharing="")
    cold = {**pod, "metadata": {"annotations": {"warmpod.io/snapshot": "restore"}}}

    for started in (expect.missed(namespace.start(cold)), *expect.cloned(namespace, pod)):
        assert len(started.get("/devices")) == 2
        assert "CUDA_CHECKPOINT_JOB_FILE" not in started.get("/read?path=/proc/1/environ")


@pytest.mark.slow
def test_eight_processes_on_eight_gpus_are_restored_onto_a_permuted_set(namespace):
    give_next(range(8))
    donor = expect.captured(namespace.start(on_gpus(8, 8)))
    give_next(own := [11, 4, 9, 6, 5, 10, 7, 8])

    replica = expect.restored(namespace.start(on_gpus(8, 8)))

    assert column(replica, "bytes") == column(donor, "bytes")
    assert len(set(column(replica, "bytes"))) == 64
    # The order of the fake's bus. A GPU that both pods have keeps its place.
    assert column(donor, "gpu") == [3, 2, 7, 1, 6, 0, 5, 4] * 8
    assert column(replica, "gpu") == [8, 11, 7, 10, 6, 9, 5, 4] * 8
    assert replica.get("/allowed") == sorted(own)
    assert [int(uuid[-2:], 16) for uuid in replica.get("/visible").split(",")] == own


def test_processes_that_share_gpu_memory_are_restored_with_a_job_file_each(
    namespace, driver_faults
):
    gpus.install_driver(build.WITH_JOBS)
    (driver_faults / "copy-milliseconds").write_text("50")
    env = {"USES": "ipc nccl", "NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    pod = on_gpus(2, 3, env=env, sharing="ipc", securityContext={"runAsUser": 1000})
    donor = expect.captured(namespace.start(pod))

    replicas = [expect.restored(replica) for replica in namespace.start_many(pod, 2)]

    seen = column(donor, "bytes")
    assert seen[5] == seen[0], "the second process reads the first one's memory"
    assert [column(replica, "bytes") for replica in replicas] == [seen, seen]


@pytest.mark.slow
def test_job_file_of_nvidia_snapshots_launcher_is_used(namespace):
    gpus.install_driver(build.WITH_JOBS)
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


@pytest.mark.slow
def test_container_with_a_gpu_is_chosen_over_the_first(namespace):
    pod = on_gpus()
    main = pod["spec"]["containers"][0]
    first = {"name": "first", "image": main["image"], "imagePullPolicy": "Never"}
    pod["spec"]["containers"].insert(0, {**first, "command": ["sleep", "1d"]})

    expect.captured(namespace.start(pod))

    assert [snapshot["container"] for snapshot in namespace.snapshots()] == ["main"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("fault", ["lock-fails", "lock-never-returns"])
def test_failed_lock_of_one_process_leaves_all_running_and_unlocked(
    namespace, driver_faults, one_of_eight_fails, fault
):
    (driver_faults / fault).touch()

    pod = expect.not_captured(namespace.start(one_of_eight_fails), "GpuFailed")

    assert len(set(column(pod, "bytes"))) == 64
    assert namespace.snapshots() == []


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "fault", ["checkpoint-fails", "checkpoint-hangs", "restore-fails", "unlock-fails"]
)
def test_donor_whose_gpu_state_may_be_lost_is_restarted(
    namespace, driver_faults, one_of_eight_fails, fault
):
    (driver_faults / fault).touch()
    pod = namespace.start(one_of_eight_fails)

    assert "GpuStuck" in pod.event("SnapshotNotCaptured")["message"]

    (driver_faults / fault).unlink()
    assert pod.ready(restarts=1).get("/devices")


@pytest.mark.slow_after_first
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
    assert (len(gpu["pids"]), gpu["memory_by_gpu"]) == (1, [64 << 20])
    assert 64 << 20 <= gpu["memory"] < 66 << 20
    assert pages > 64 << 20
    assert pod.get("/devices") == before
    assert pod.restarts == 0
    cluster.path(archive).unlink()
