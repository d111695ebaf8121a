"""containerd's own checkpoint commands, on containers that use the wrapper."""

import fcntl
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from integration import cluster, expect
from integration.gpus import QUICK_INIT, column, on_gpus
from integration.node import images
from integration.standin.build import VERSION
from integration.standin.device_plugin import DRIVER_ROOT, LIBRARIES

WRAPPER = "/var/lib/warmpod/bin/runc"


def ctr(*arguments, check=True):
    return cluster.run("ctr", "-n", "k8s.io", *arguments, check=check)


def devices():
    return cluster.get("127.0.0.1", "/devices")


def is_serving():
    try:
        return cluster.get("127.0.0.1", "/health")
    except OSError:
        return False


def remove(name):
    ctr("task", "rm", "--force", name, check=False)
    ctr("container", "rm", name, check=False)


def status(name):
    rows = map(str.split, ctr("task", "ls").stdout.splitlines())
    return next(row[2] for row in rows if row[0] == name)


@pytest.fixture
def container(driver_faults):
    """It serves on the node's own loopback."""
    name = f"ctr-{os.urandom(4).hex()}"

    def start(program="gpu_user", gpus=("/dev/nvidia3",)):
        mounts = {cluster.WORKLOADS: "/app"}
        # CRIU cannot restore a mount whose source is a link, and ctr does not resolve one.
        mounts |= {
            DRIVER_ROOT + file.replace(".so.1", f".so.{VERSION}"): file for file in LIBRARIES
        }
        options = [f"--mount=type=bind,src={a},dst={b},options=rbind:ro" for a, b in mounts.items()]
        options += [f"--device={gpu}" for gpu in gpus]
        options += [f"--env={name}={value}" for name, value in QUICK_INIT.items()]
        options += ["--detach", "--null-io", "--net-host", f"--runc-binary={WRAPPER}"]
        ctr("run", *options, images.PYTHON, name, "python3", "-B", f"/app/{program}.py", "2")
        cluster.wait_for(is_serving, "the container")
        return name

    yield start
    for each in (name, f"{name}-copy"):
        remove(each)
    ctr("images", "rm", name, check=False)


def restore(name):
    """ctr stays to wait for the task."""
    command = f"setsid ctr -n k8s.io container restore --live --rw {name}-copy {name}"
    cluster.run("sh", "-c", f"{command} </dev/null >/var/log/ctr.log 2>&1 &")
    return cluster.path("/var/log/ctr.log")


def test_live_restore_brings_back_the_gpu_state(container):
    name = container()
    before = devices()

    ctr("container", "checkpoint", "--task", "--rw", "--image", name, name)

    assert (status(name), devices()) == ("RUNNING", before)
    remove(name)
    log = restore(name)
    cluster.wait_for(is_serving, log.read_text)
    assert devices() == before


def test_task_checkpoint_holds_the_gpu_state(container, shared):
    name, (inside, folder) = container(), shared
    before = devices()

    ctr("task", "checkpoint", f"--image-path={inside}", name)

    note = json.loads((folder / "warmpod-gpu.json").read_text())
    assert ([gpu["minor"] for gpu in note["gpu"]["gpus"]], len(note["gpu"]["pids"])) == ([3], 2)
    assert (status(name), devices()) == ("RUNNING", before)
    ctr("task", "checkpoint", "--exit", f"--image-path={inside}/again", name)
    cluster.wait_for(lambda: status(name) == "STOPPED", "the task to exit")
    assert (folder / "again/warmpod-gpu.json").exists()


def test_driver_that_fails_is_named_and_the_container_runs_on(container, driver_faults):
    name = container()
    before = devices()
    (driver_faults / "lock-fails").touch()

    failed = ctr("task", "checkpoint", name, check=False)

    assert "warmpod: cuCheckpointProcessLock gave error" in failed.stderr
    assert (status(name), devices()) == ("RUNNING", before)

    (driver_faults / "lock-fails").unlink()
    ctr("container", "checkpoint", "--task", "--rw", "--image", name, name)
    remove(name)
    (driver_faults / "restore-fails").touch()
    log = restore(name)
    cluster.wait_for(
        lambda: "cuCheckpointProcessRestore gave error" in log.read_text(), log.read_text
    )
    cluster.wait_for(lambda: not is_serving(), "the half-restored container to be killed")


def test_container_without_a_gpu_is_checkpointed_as_usual(container):
    name = container("plain", gpus=())
    birth = cluster.get("127.0.0.1", "/birth")

    ctr("container", "checkpoint", "--task", "--rw", "--image", name, name)
    remove(name)

    cluster.wait_for(is_serving, restore(name).read_text)
    assert cluster.get("127.0.0.1", "/birth") == birth


def test_task_checkpoint_of_a_pod_leaves_it_running(namespace, driver_faults, shared):
    pod = expect.captured(namespace.start(on_gpus()))
    before = column(pod, "bytes")

    ctr("task", "checkpoint", f"--image-path={shared[0]}", pod.container_id)

    assert (shared[1] / "warmpod-gpu.json").exists()
    assert (column(pod, "bytes"), pod.restarts) == (before, 0)


def test_checkpoint_waits_for_another_gpu_copy_on_the_node(container, shared):
    name, (inside, folder) = container(), shared
    with ThreadPoolExecutor() as pool, cluster.path("/run/warmpod/gpu-copy.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiter = f":{os.fstat(lock.fileno()).st_ino} "

        call = pool.submit(ctr, "task", "checkpoint", f"--image-path={inside}", name)

        def is_waiting():
            locks = Path("/proc/locks").read_text().splitlines()
            return any("->" in line and waiter in line for line in locks)

        cluster.wait_for(is_waiting, "the checkpoint to wait for the lock")
        assert list(folder.iterdir()) == []
    assert call.result().returncode == 0
