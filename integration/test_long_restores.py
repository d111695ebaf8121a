"""A restore that takes long holds up nothing else, and one without its usual worker still works."""

import time
from contextlib import contextmanager, suppress

import grpc
import pytest

from integration import cluster, cri, expect
from integration.cluster import template
from integration.faults import rig

SIDECAR = {
    "name": "sidecar",
    "image": cluster.images.PYTHON,
    "imagePullPolicy": "Never",
    "command": ["sleep", "3600"],
}


def alone(**more):
    return template("bulk", "32", **more)


def with_sidecar(**more):
    pod = alone(annotations={**cluster.AUTO, "warmpod.io/containers": "main"}, **more)
    pod["spec"]["containers"].append(SIDECAR)
    return pod


@pytest.fixture(scope="module")
def orders(node):
    with rig.breakpoints() as folder:
        yield folder


@contextmanager
def held(namespace, orders, pod, step="restore-hooks"):
    """Yields the pod and its worker's pid. The restore goes on when the block ends."""
    (name,) = namespace.next_names(1)
    (orders / f"stop-{name}").write_text(step)
    try:
        started = namespace.start(pod)
        cluster.wait_for((orders / f"at-{name}").exists, started.story)
        yield started, (orders / f"at-{name}").read_text()
    finally:
        (orders / f"stop-{name}").unlink()
        (orders / f"at-{name}").unlink(missing_ok=True)


def running(pod, name):
    cluster.wait_for(lambda: "running" in pod.container(name).get("state", {}), pod.story)
    return pod


def measured(way, call="ListContainerStats", timeout=20):
    with cri.channel(way) as line:
        data = line.unary_unary(cri.path_of(call))(cri.request(call), timeout=timeout)
    return {entry.attributes.id for entry in cri.reply(call, data).stats}


@pytest.mark.slow
def test_node_has_stats_while_a_restore_has_its_pods_shim_locked(namespace, orders):
    source = expect.captured(namespace.start(pod := with_sidecar()))
    pod["spec"]["containers"].reverse()

    with held(namespace, orders, pod, "restore-memory") as (replica, _):
        began = time.monotonic()
        # At the deadline containerd sends what it has, which can arrive just in time.
        with suppress(grpc.RpcError):
            measured("direct", timeout=2)
        assert time.monotonic() - began > 1.5
        assert source.container_id in measured("proxy")
        assert measured("proxy", "ListPodSandboxStats")

    assert expect.restored(replica).get("/birth") == source.get("/birth")


@pytest.mark.slow
def test_sidecar_runs_during_a_restore_that_outlives_the_proxy(namespace, orders):
    source = expect.captured(namespace.start(with_sidecar()))

    with held(namespace, orders, with_sidecar()) as (replica, _):
        running(replica, "sidecar").kubectl("exec", replica.name, "-c", "sidecar", "--", "true")
        assert replica.container_id in measured("direct")
        cluster.restart("warmpod")
        assert not replica.container("main")["ready"]
        with pytest.raises(OSError):
            replica.get("/health", timeout=1)

    assert expect.restored(replica).get("/touch") == source.get("/touch")
    assert replica.kubectl("exec", replica.name, "--", "hostname") == f"{replica.name}\n"


def test_restore_that_fails_after_its_container_has_started_costs_one_restart(namespace, orders):
    source = expect.captured(namespace.start(with_sidecar()))

    with held(namespace, orders, with_sidecar()) as (replica, worker):
        running(replica, "sidecar")
        cluster.run("kill", "-9", worker)

    assert "the container is restarted" in replica.event("SnapshotFallback")["message"]
    assert replica.ready(restarts=1).get("/birth") != source.get("/birth")
    assert (replica.restarts, replica.get("/hostname")) == (1, replica.name)
    assert expect.restored(namespace.start(with_sidecar())).get("/birth") == source.get("/birth")


@pytest.mark.slow
def test_pod_can_be_deleted_during_its_restore(namespace, orders):
    expect.captured(namespace.start(with_sidecar()))

    with held(namespace, orders, with_sidecar()) as (replica, worker):
        folder = cluster.path(f"/run/warmpod/containers/{running(replica, 'main').container_id}")
        replica.delete()
        cluster.wait_for(lambda: not folder.exists(), "the container's folder to go")
        assert not cluster.path(f"/proc/{worker}").exists()

    assert [found["state"] for found in namespace.snapshots()] == ["ready"]


@pytest.mark.slow
def test_restore_of_three_minutes_holds_up_no_call_for_stats(namespace, orders):
    source = expect.captured(namespace.start(alone()))

    with held(namespace, orders, alone()) as (replica, _):
        until = time.monotonic() + 180
        while time.monotonic() < until:
            assert source.container_id in measured("proxy", timeout=1)
            time.sleep(0.5)

    assert expect.restored(replica).get("/touch") == source.get("/touch")


@pytest.mark.slow
def test_restore_starts_no_python(namespace):
    source = expect.captured(namespace.start(alone()))
    cluster.wait_for(cluster.resident, "the resident worker")
    (site,) = cluster.path(cluster.paths.INSIDE_VENV).glob("lib/python3*/site-packages")
    (site / "note.pth").write_text("import sys; print(sys.orig_argv, file=open('/run/ran', 'a'))\n")
    try:
        replica = expect.restored(namespace.start(alone()))
        cluster.run("warmpod", "--version")
    finally:
        (site / "note.pth").unlink()
    ran = cluster.run("sh", "-c", "cat /run/ran; rm /run/ran").stdout.splitlines()

    assert replica.get("/birth") == source.get("/birth")
    assert ran and all("--version" in line for line in ran)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["-KILL", "-STOP"])
def test_pod_is_restored_although_the_resident_worker_is_dead_or_stuck(namespace, how):
    source = expect.captured(namespace.start(alone()))
    cluster.run("kill", how, before := cluster.wait_for(cluster.resident, "the resident worker"))

    assert expect.restored(namespace.start(alone())).get("/birth") == source.get("/birth")
    cluster.wait_for(lambda: cluster.resident() not in (0, before), "a new resident worker")
