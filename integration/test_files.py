"""A replica has the files, shared memory and handles that the donor had."""

import errno

import pytest

from integration import cluster, expect
from integration.cluster import template
from integration.test_fallback import SEEDED

SCRATCH = ("/scratch", {"emptyDir": {}})


def test_root_filesystem_and_empty_dir_are_just_the_donors(namespace):
    pod = template("files", volumes=[SCRATCH], pod={"initContainers": [SEEDED]})

    donor, replica = expect.cloned(namespace, pod)

    tree = replica.get("/tree")
    assert tree == donor.get("/tree")
    assert {"/made/.wh.real", "/scratch/deep/er/random", "/etc/apt"} <= tree.keys()
    assert not {"/etc/issue", "/etc/skel", "/scratch/husk"} & tree.keys()


@pytest.mark.parametrize("volumes", [[], [("/dev/shm", {"emptyDir": {"medium": "Memory"}})]])
def test_multiprocessing_works_and_is_not_shared_with_the_donor(namespace, volumes):
    donor, replica = expect.cloned(namespace, template("shared_memory", volumes=volumes))

    assert replica.get("/add?amount=2") == [7, 7, 7]
    assert donor.get("/add?amount=1") == [6, 6, 6]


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
