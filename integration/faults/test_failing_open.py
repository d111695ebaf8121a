"""Whatever is wrong with warmpod or with what it calls, the node's other pods do not notice."""

import select
import signal
import socket

import pytest

from integration import cluster, expect, gpus
from integration.cluster import template
from integration.faults import rig
from integration.faults.breakpoints import BUGS
from integration.node import pki


def node_is_ready():
    """Since when."""
    conditions = cluster.api("nodes/node")["status"]["conditions"]
    (ready,) = (condition for condition in conditions if condition["type"] == "Ready")
    return ready["status"] == "True" and ready["lastTransitionTime"]


@pytest.mark.slow
def test_bug_in_any_of_our_steps_costs_no_pod_its_start(namespace):
    expect.captured(namespace.start(template("plain")))
    with rig.breakpoints() as folder:
        cluster.restart("warmpod")
        for bug in BUGS:
            (folder / "bug").write_text(bug)

            pod = namespace.start(template("plain")).ready()

            assert (pod.restarts, pod.get("/hostname")) == (0, pod.name), bug
            cluster.wait_for((folder / "bitten").exists, f"{bug} to be called")
            (folder / "bug").unlink()
            (folder / "bitten").unlink()
    cluster.restart("warmpod")


def test_hung_driver_holds_up_no_other_pod(namespace, driver_faults):
    expect.captured(namespace.start(template("plain")))
    donor = expect.captured(namespace.start(gpus.on_gpus()))
    with rig.breakpoints() as folder:
        # More than there are turns to restore.
        for name in namespace.next_names(5):
            (folder / f"stop-{name}").write_text("restore-gpu")
        stuck = namespace.start_many(gpus.on_gpus(), 5)
        cluster.wait_for(lambda: len(list(folder.glob("at-*"))) == 5, "the restores to hang")

        plain, annotated = namespace.start_all(
            [template("plain", annotations={}), template("plain")]
        )

        assert expect.restored(annotated).execute("true") == plain.ready().execute("true") == ""
        assert [pod.events() for pod in stuck] == [[]] * 5
    assert [expect.restored(pod).get("/birth") for pod in stuck] == [donor.get("/birth")] * 5


def test_hung_store_holds_up_no_other_pod(namespace):
    expect.captured(namespace.start(template("plain")))
    with cluster.in_network():
        silent = socket.create_server(("127.0.0.1", 0))
    store = f"oci://127.0.0.1:{silent.getsockname()[1]}/snapshots"
    with silent, cluster.with_store(shared=store, timeout="30s"):
        stuck = namespace.start(template("plain", env={"NOT": "on this node"}))
        cluster.wait_for(stuck.container, "the pod to be taken up")
        cluster.wait_for(lambda: select.select([silent], [], [], 0)[0], "the lookup")

        plain, annotated = namespace.start_all(
            [template("plain", annotations={}), template("plain")]
        )

        assert expect.restored(annotated).execute("true") == plain.ready().execute("true") == ""
        assert stuck.events() == []
        silent.close()
        expect.missed(stuck, "StoreUnavailable")


def test_hung_api_server_gives_cold_starts(namespace):
    with cluster.in_network():
        silent = socket.create_server(("127.0.0.1", 0))
    config = cluster.path("/etc/kubernetes/kubelet.conf").read_text()
    config = config.replace(f"{pki.ADDRESS}:6443", f"127.0.0.1:{silent.getsockname()[1]}")
    cluster.path("/run/silent.conf").write_text(config)
    told_when = {**cluster.AUTO, "warmpod.io/ready": "tcp://:8000"}
    with silent, cluster.configured("warmpod", kubernetes={"kubeconfig": "/run/silent.conf"}):
        wishes = [{}, told_when, *[cluster.AUTO] * 5]

        pods = namespace.start_all([template("plain", annotations=wish) for wish in wishes])

        assert [pod.ready().restarts for pod in pods] == [0] * len(pods)
        for pod in pods[1:3]:
            assert cluster.warmpod_json("explain", pod)["outcomes"][0]["reason"] == "PodUnknown"


def test_running_pods_do_not_notice_a_crash_an_upgrade_or_a_late_containerd(namespace):
    donor, replica = expect.cloned(namespace, template("plain"))
    since, line = node_is_ready(), cluster.connect(replica.addresses[0], cluster.PORT)
    hold = cluster.path("/run/services/containerd.hold")

    cluster.restart("warmpod", signal.SIGKILL)
    cluster.wait_until_kubelet_reconnects(replica)
    assert replica.execute("hostname") == f"{replica.name}\n"
    (wheel,) = cluster.path("/var/lib/wheel").iterdir()
    cluster.run(
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--force-reinstall",
        f"/var/lib/wheel/{wheel.name}",
    )
    cluster.restart("warmpod")
    assert expect.restored(namespace.start(template("plain"))).get("/birth") == donor.get("/birth")
    assert node_is_ready() == since

    hold.touch()
    try:
        cluster.run("kill", "-9", cluster.service_pid("containerd"))
        cluster.restart("warmpod", signal.SIGKILL)
    finally:
        hold.unlink()
    assert expect.restored(namespace.start(template("plain"))).get("/birth") == donor.get("/birth")
    with line:
        line.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert b"200" in line.recv(100)
    assert donor.restarts == replica.restarts == 0


def test_proxy_that_restarts_goes_on_watching_a_new_replica(namespace):
    pod = template("mortal", "unready", pod={"restartPolicy": "Never"})
    expect.captured(namespace.start(pod))
    replica = namespace.start(pod)
    replica.event("SnapshotRestored")

    cluster.restart("warmpod", signal.SIGKILL)
    cluster.wait_for(
        lambda: cluster.workers(replica.container_id, "health"),
        "the watch",
    )
    replica.get("/crash")

    assert "exited" in replica.event("SnapshotSetAside")["message"]
