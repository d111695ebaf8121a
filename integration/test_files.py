"""A replica has the files, shared memory and handles that the donor had."""

import errno

import pytest

from integration import cluster, expect
from integration.cluster import host_path, template
from integration.test_fallback import SEEDED

SCRATCH = ("/scratch", {"emptyDir": {}})


def test_root_filesystem_and_empty_dir_are_just_the_donors(namespace):
    pod = template("files", volumes=[SCRATCH], pod={"initContainers": [SEEDED]})

    donor, replica = expect.cloned(namespace, pod)

    tree = replica.get("/tree")
    assert tree == donor.get("/tree")
    assert {"/made/.wh.real", "/scratch/deep/er/random", "/etc/apt"} <= tree.keys()
    assert not {"/etc/issue", "/etc/skel", "/scratch/husk"} & tree.keys()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("volumes", [[], [("/dev/shm", {"emptyDir": {"medium": "Memory"}})]])
def test_multiprocessing_works_and_is_not_shared_with_the_donor(namespace, volumes):
    donor, replica = expect.cloned(namespace, template("shared_memory", volumes=volumes))

    assert replica.get("/add?amount=2") == [7, 7, 7]
    assert donor.get("/add?amount=1") == [6, 6, 6]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("propagation", ["None", "HostToContainer"])
def test_mounts_below_a_volume_stay_on_the_node_and_reach_the_restored_pod(
    namespace, shared, mount_below, propagation
):
    inside, folder = shared
    (folder / "disk").mkdir()
    (folder / "disk/weights").write_text("old")
    mount_below("a disk", "--bind", f"{inside}/disk")
    (mount_below("ram") / "weights").write_text("old")
    volume = ({"mountPath": "/model", "mountPropagation": propagation}, host_path(inside))
    script = "held = open('/model/a disk/weights'); import loader"
    command = ["python3", "-Bc", script, "/model/ram/weights"]
    pod = template("loader", command=command, workingDir="/app", volumes=[volume])
    expect.captured(namespace.start(pod))
    (mount_below("later") / "file").write_text("later")
    (mount_below("ram/deep") / "file").write_text("deep")

    replica = expect.restored(namespace.start(pod))

    replica.get("/write?path=/model/ram/reply&text=shared")
    assert (folder / "ram/reply").read_text() == "shared"
    assert replica.get("/read?path=/model/later/file") == (folder / "later/file").read_text()
    assert replica.get("/read?path=/model/ram/deep/file") == "deep"
    for name in ("last", "ram/last", "later/last"):
        mount_below(name)
        is_seen = f"/model/{name} " in replica.get("/read?path=/proc/mounts")
        assert is_seen == (propagation == "HostToContainer"), name
    (folder / "ram/weights").write_text("new")
    pod["metadata"]["annotations"]["warmpod.io/snapshot"] = "restore"
    expect.missed(namespace.start(pod), "'/model/ram/weights' has changed")


@pytest.mark.slow
def test_exec_and_deletion_work_after_the_state_folder_is_moved_away(namespace):
    _, replica = expect.cloned(namespace, template("plain"))
    cluster.run("mv", "/var/lib/warmpod", "/var/lib/moved")
    try:
        assert replica.execute("echo", "here") == "here\n"
        cluster.run("rm", "-r", "/var/lib/warmpod")
        replica.kubectl("delete", "pod", replica.name, "--timeout=8s")
    finally:
        cluster.run("sh", "-c", "cp -al /var/lib/moved/. /var/lib/warmpod -f; rm -r /var/lib/moved")


@pytest.fixture(scope="module")
def holder():
    namespace = cluster.Namespace()
    config = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "config"}}
    namespace.apply({**config, "data": {"setting": "on"}})
    volumes = [SCRATCH, ("/config", {"configMap": {"name": "config"}})]
    donor, replica = expect.cloned(namespace, template("handles", volumes=volumes))
    donor.delete()
    yield replica
    namespace.delete()


def test_open_and_mapped_files_are_the_new_pods(holder):
    contents = holder.get("/contents")

    assert holder.name in contents.pop("hosts")
    assert contents == {"mapped": "nameless", "memfd": "memfd", "setting": "on", "counter": 7}


def test_file_locks_are_held(holder):
    assert holder.get("/is_locked") == [True, True]


@pytest.mark.parametrize("folder", ["/tmp/watched", "/scratch"])
def test_inotify_watches_the_new_pods_files(holder, folder):
    assert holder.get(f"/notice?folder={folder}") == folder


def test_timers_go_on_and_time_never_runs_backwards(holder):
    assert holder.get("/clocks") == {"ticking": True, "in order": True}
    assert holder.execute("sh", "-c", "sleep 0.1; echo awake") == "awake\n"


def test_io_uring_is_absent_so_that_libraries_fall_back(holder):
    assert holder.get("/io_uring") == [-1, errno.ENOSYS]
