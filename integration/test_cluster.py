"""Snapshots between nodes, through S3."""

import json
import math
import os
import signal

import pytest

from integration import cluster, expect, servers, sharing
from integration.node import second
from integration.sharing import slow_starter

LIKE_A_MODEL = slow_starter(4)


@pytest.fixture(scope="module")
def s3(node, tmp_path_factory):
    with (
        sharing.s3(tmp_path_factory.mktemp("s3")) as server,
        cluster.with_store(shared=f"s3://{servers.BUCKET}/cluster", lease="10s"),
    ):
        yield server


@pytest.fixture
def two_nodes(s3, namespace):
    with sharing.second_node(namespace):
        yield


def on(node, template):
    return {**template, "spec": {**template["spec"], "nodeName": node}}


def shared_donor(namespace, template=LIKE_A_MODEL):
    donor = expect.captured(namespace.start(template))
    donor.event("SnapshotShared")
    return donor


def test_one_capture_serves_both_nodes(namespace, two_nodes):
    donor = expect.captured(namespace.start(on("node", LIKE_A_MODEL)))
    donor.event("SnapshotShared")

    replica = expect.restored(namespace.start(on("second", LIKE_A_MODEL)))

    assert replica.get("/birth") == donor.get("/birth")
    assert (replica.get("/hostname"), replica.addresses[0][:6]) == (replica.name, "10.89.")
    there = json.loads(cluster.run("warmpod", "ls", "--json", env=second.ENVIRONMENT).stdout)
    assert [found["id"] for found in there] == [found["id"] for found in namespace.snapshots()]

    # Longer than a lease, so the donor's node must renew it.
    together = namespace.start_all([on(node, slow_starter(12)) for node in ("node", "second") * 3])
    ends = [pod.event(*expect.CAPTURE_ENDED, timeout=90) for pod in together]

    assert [end["reason"] for end in ends].count("SnapshotCaptured") == 1
    assert sum("is capturing it for the cluster" in end["message"] for end in ends) == 3
    assert all(pod.ready().restarts == 0 for pod in together)


@pytest.mark.slow
def test_pod_waits_for_the_snapshot_that_another_node_is_about_to_share(namespace, two_nodes):
    # SeaweedFS takes longer over its first write than a node waits for a lease.
    shared_donor(namespace, on("node", cluster.template("plain")))
    source = namespace.start(on("node", slow_starter(18)))
    source.event("SnapshotMiss")
    cluster.wait_for(lambda: source.age > 11, "a lead that makes waiting pay")

    waiter = expect.restored(namespace.start(on("second", slow_starter(18))))

    assert "for another pod's capture" in waiter.event("SnapshotRestored")["message"]
    assert waiter.get("/birth") == source.ready().get("/birth")


@pytest.mark.slow
def test_pod_with_a_higher_memory_limit_finds_the_shared_snapshot(s3, namespace):
    small, large = (slow_starter(4, resources={"limits": {"memory": m}}) for m in ("200Mi", "1Gi"))
    source = shared_donor(namespace, small)
    sharing.forget_locally(namespace)

    assert expect.restored(namespace.start(large)).get("/birth") == source.get("/birth")


@pytest.mark.slow
def test_fetch_begins_with_the_sandbox_and_pull_warms_a_node(s3, namespace):
    held_up = {"name": "init", "image": cluster.images.PYTHON, "imagePullPolicy": "Never"}
    donor = shared_donor(namespace)
    (snapshot,) = namespace.snapshots()
    sharing.forget_locally(namespace)

    waiting = namespace.start(
        slow_starter(4, pod={"initContainers": [{**held_up, "command": ["sleep", "600"]}]})
    )

    assert cluster.wait_for(namespace.snapshots, "the fetch")[0]["id"] == snapshot["id"]
    assert waiting.events() == []
    sharing.forget_locally(namespace)
    listed = cluster.warmpod_json("ls", "--shared", "-n", namespace.name)
    assert [found["id"] for found in listed] == [snapshot["id"]]
    cluster.run("warmpod", "pull", "--namespace", namespace.name)
    cluster.run("warmpod", "rm", "--shared", snapshot["id"])
    assert expect.restored(namespace.start(LIKE_A_MODEL)).get("/birth") == donor.get("/birth")


@pytest.mark.slow
def test_slow_fetch_gives_a_cold_start_and_goes_on_for_the_next_pod(s3, namespace):
    donor = shared_donor(namespace)
    sharing.forget_locally(namespace)

    with sharing.linked(s3, 100_000) as link:
        impatient = expect.missed(namespace.start(LIKE_A_MODEL), "FetchTooSlow")
        # The fetch now fills the link, so this pod's lookup gets no answer.
        expect.missed(namespace.start(LIKE_A_MODEL), "FetchTooSlow")
        link.rate = math.inf
        cluster.wait_for(namespace.snapshots, "the fetch")

    assert [event["reason"] for event in impatient.events()] == ["SnapshotMiss"]
    assert expect.restored(namespace.start(LIKE_A_MODEL)).get("/birth") == donor.get("/birth")


@pytest.mark.slow
def test_store_that_hangs_or_denies_gives_a_cold_start_and_gets_the_snapshot_later(s3, namespace):
    os.kill(s3.pid, signal.SIGSTOP)
    try:
        never = cluster.template("plain", annotations={"warmpod.io/snapshot": "restore"})
        expect.missed(namespace.start(never), "StoreUnavailable", "did not answer within 3")
    finally:
        os.kill(s3.pid, signal.SIGCONT)

    with sharing.reached_through(s3.address, "wrong"):
        pod = expect.missed(
            namespace.start(cluster.template("plain")), "StoreUnavailable", "Signature"
        )
        assert "StoreUnavailable" in expect.captured(pod).event("SnapshotNotShared")["message"]
        cluster.restart("warmpod", signal.SIGKILL)

    pod.event("SnapshotShared")
    assert len(cluster.warmpod_json("ls", "--shared", "-n", namespace.name)) == 1


def test_pod_gets_nothing_of_another_namespace_or_of_an_earlier_one(s3, namespace):
    plain = cluster.template("plain")
    donor = shared_donor(namespace, plain)
    (snapshot,) = namespace.snapshots()
    naming = cluster.template("plain", annotations={"warmpod.io/from": snapshot["id"]})
    birth, other = donor.get("/birth"), cluster.Namespace()

    expect.missed(other.start(naming), "NoSnapshot", "there is no snapshot")
    assert other.snapshots() == []
    other.delete()

    cluster.kubectl("delete", "namespace", namespace.name)
    reborn = cluster.Namespace(namespace.name)
    for pod in reborn.start_all([naming, plain]):
        assert expect.missed(pod, "earlier namespace").get("/birth") != birth
