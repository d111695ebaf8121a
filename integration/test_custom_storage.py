"""GPU memory that goes straight between the GPUs and the snapshot, on the fake driver."""

import pytest

from integration import cluster, expect, gpus
from integration.gpus import column, give_next, on_gpus
from integration.standin import build
from warmpod.snapshot import gpu_map
from warmpod.snapshot.ondisk import Layout


@pytest.fixture(autouse=True)
def new_driver(driver_faults):
    gpus.install_driver(build.WITH_CUSTOM_STORAGE)
    yield
    cluster.run("sh", "-c", "rm -f /var/lib/warmpod/custom-storage-failed-*")


def layout_of(namespace):
    (found,) = namespace.snapshots()
    return Layout(str(cluster.path(found["path"])))


def with_little_room():
    """The fake's GPU memory is charged to the container. The limit has no room for a copy of it."""
    return on_gpus(2, limits={"memory": "400Mi"}, env={"MEBIBYTES": "128", "USES": "random"})


def test_memory_limit_need_not_hold_a_copy_of_the_weights(namespace):
    pod = with_little_room()
    give_next([0, 1])
    source = expect.captured(namespace.start(pod))
    give_next([5, 4])

    replica = expect.restored(namespace.start(pod))

    assert column(replica, "bytes") == column(source, "bytes")
    assert sorted(column(replica, "gpu")) == [4, 5]
    assert sum(extent.size for extent in gpu_map.read(layout_of(namespace).gpu_map)) >= 256 << 20


@pytest.mark.slow
def test_processes_of_a_job_get_their_shared_memory_back(namespace):
    source, replica = expect.cloned(namespace, on_gpus(2, 3, env={"USES": "ipc"}, sharing="ipc"))

    assert column(replica, "bytes") == column(source, "bytes")
    assert gpu_map.read(layout_of(namespace).gpu_map)


@pytest.mark.slow
def test_damaged_block_never_reaches_a_running_process(namespace):
    pod = on_gpus(env={"MEBIBYTES": "16", "USES": "random"})
    source = expect.captured(namespace.start(pod))
    layout = layout_of(namespace)
    with open(layout.pack(gpu_map.read(layout.gpu_map)[0].packs[0].number), "r+b") as pack:
        pack.seek(5 << 20)
        pack.write(b"damage")

    cold = expect.fell_back(namespace.start(pod), "SnapshotDamaged", "checksum")

    assert cold.get("/birth") != source.get("/birth")


@pytest.mark.slow
def test_older_driver_is_captured_through_the_processes_memory(namespace):
    gpus.install_driver(build.WITH_JOBS)

    source, replica = expect.cloned(namespace, on_gpus())

    assert column(replica, "bytes") == column(source, "bytes")
    assert "gpu.map" not in layout_of(namespace).present()


@pytest.mark.slow
def test_no_other_workload_risks_it_once_the_driver_has_failed(namespace, driver_faults):
    (driver_faults / "checkpoint-fails").touch()
    assert "GpuStuck" in namespace.start(on_gpus()).event("SnapshotNotCaptured")["message"]
    cluster.api(f"namespaces/{namespace.name}/pods", method="DELETE")
    (driver_faults / "checkpoint-fails").unlink()

    source, replica = expect.cloned(namespace, on_gpus(env={"ANOTHER": "workload"}))

    assert column(replica, "bytes") == column(source, "bytes")
    assert "gpu.map" not in layout_of(namespace).present()
