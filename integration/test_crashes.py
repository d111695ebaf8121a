"""A capture that is cut short leaves nothing frozen, locked, gated or half-written."""

import signal

import pytest

from integration import cluster, expect
from integration.cluster import template
from integration.gpus import on_gpus

STORE = "/var/lib/warmpod/store"


def nothing_is_left(namespace):
    cluster.wait_for(lambda: not any(cluster.path(f"{STORE}/staging").iterdir()), "the sweep")
    return namespace.snapshots() == []


def started(pod):
    cluster.wait_for(lambda: pod.container().get("containerID"), "the container")
    return pod


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["capture", "proxy"])
def test_kill_while_the_donor_starts_opens_the_gate(namespace, victim):
    pod = started(namespace.start(template("recorder", "600")))

    if victim == "proxy":
        cluster.restart("warmpod", signal.SIGKILL)
    else:
        cluster.run("kill", "-9", cluster.shim_pid("capture", pod.container_id))

    assert pod.get("/alive", timeout=20)
    assert pod.restarts == 0
    assert nothing_is_left(namespace)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("victims", [["capture"], ["proxy"], ["proxy", "capture"]], ids="+".join)
def test_kill_during_the_dump_leaves_the_donor_running(
    namespace, driver_faults, slow_dumps, victims
):
    pod = started(namespace.start(on_gpus()))
    cluster.wait_for(slow_dumps.exists, "the dump")
    pids = {
        "capture": cluster.shim_pid("capture", pod.container_id),
        "proxy": cluster.service_pid("warmpod"),
    }

    cluster.run("kill", "-9", *(pids[victim] for victim in victims))

    assert pod.ready().get("/devices")
    assert pod.restarts == 0
    assert nothing_is_left(namespace)


@pytest.mark.slow
def test_pod_deleted_during_the_dump_goes_away(namespace, slow_dumps):
    pod = started(namespace.start(template("plain")))
    folder = cluster.path(f"/run/warmpod/containers/{pod.container_id}")
    cluster.wait_for(slow_dumps.exists, "the dump")

    pod.delete()

    cluster.wait_for(lambda: not folder.exists(), "the kubelet to remove the container", 90)
    assert nothing_is_left(namespace)


def test_shim_killed_in_the_middle_of_a_restore_gives_a_cold_start(namespace, driver_faults):
    donor = expect.captured(namespace.start(on_gpus()))
    (driver_faults / "restore-is-slow").touch()
    pod = namespace.start(on_gpus())
    containers = cluster.path("/run/warmpod/containers")
    (answers,) = cluster.wait_for(
        lambda: list(containers.glob("*/guest/agent.sock")), "the restore"
    )

    cluster.run("kill", "-9", cluster.shim_pid("restore", answers.parents[1].name))

    (driver_faults / "restore-is-slow").unlink()
    assert expect.fell_back(pod, "Interrupted").get("/birth") != donor.get("/birth")
    assert pod.get("/hostname") == pod.name


def test_full_disk_skips_the_capture(namespace):
    cluster.path(STORE).mkdir(exist_ok=True)
    cluster.run("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", STORE)
    try:
        assert expect.not_captured(namespace.start(template("plain")), "DiskFull").get("/health")
    finally:
        cluster.run("umount", "--lazy", STORE)


@pytest.mark.slow
def test_pods_restore_after_the_proxy_and_containerd_have_restarted(namespace):
    donor, replica = expect.cloned(namespace, template("plain"))

    cluster.restart("warmpod", signal.SIGKILL)
    cluster.restart("containerd")

    assert expect.restored(namespace.start(template("plain"))).get("/birth") == donor.get("/birth")
    assert replica.execute("hostname") == f"{replica.name}\n"
    assert replica.restarts == donor.restarts == 0


@pytest.mark.slow
def test_container_is_thawed_once_the_runtime_works_again(namespace):
    broken = cluster.path("/run/broken")
    script = """case " $* " in
        *" checkpoint "*) touch /run/broken;;
        *"runc.log."*) [ -e /run/broken ] && exit 1;;
    esac"""
    with cluster.runc_after(script):
        pod = namespace.start(template("plain"))
        pod.event("SnapshotNotCaptured")
        with pytest.raises(OSError):
            pod.get("/health", timeout=1)
        broken.unlink()

        assert pod.ready().restarts == 0


@pytest.mark.slow
def test_recovery_that_must_kill_the_container_says_so(namespace, driver_faults, slow_dumps):
    pod = started(namespace.start(on_gpus()))
    cluster.wait_for(slow_dumps.exists, "the dump")
    (driver_faults / "restore-fails").touch()

    cluster.run("kill", "-9", cluster.shim_pid("capture", pod.container_id))

    assert "(GpuStuck)" in pod.event("SnapshotNotCaptured", nth=1)["message"]
    assert pod.ready(restarts=1).get("/devices")
