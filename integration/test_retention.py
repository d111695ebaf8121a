"""Secrets go with their namespace."""

import pytest

from integration import cluster, expect, plugin
from integration.cluster import template


def shared_ids(namespace):
    return [found["id"] for found in cluster.warmpod_json("ls", "--shared", "-n", namespace.name)]


@pytest.mark.slow
def test_deleted_namespace_leaves_the_node_and_the_shared_store_by_itself(namespace, shared):
    doomed = cluster.Namespace()
    with cluster.with_store(shared=shared[0], retention_check="1s"):
        for pod in [place.start(template("plain")) for place in (namespace, doomed)]:
            pod.event("SnapshotShared")
        cluster.run("warmpod", "pin", "-n", doomed.name)

        cluster.kubectl("delete", "namespace", doomed.name, "--wait=false")

        cluster.wait_for(lambda: not (doomed.snapshots() or shared_ids(doomed)), "their removal")
        assert [found["id"] for found in namespace.snapshots()] == shared_ids(namespace) != []


@pytest.mark.slow
def test_gc_removes_a_rotated_secret_and_nothing_while_the_api_server_is_silent(namespace):
    plugin.secret(namespace, "hub", token="old")
    source = {"secret": {"secretName": "hub"}}
    expect.captured(namespace.start(template("plain", volumes=[("/hub", source)])))
    (snapshot,) = namespace.snapshots()
    assert snapshot["id"] not in cluster.run("warmpod", "gc").stdout
    plugin.secret(namespace, "hub", token="new")

    with cluster.stopped("kube-apiserver"):
        assert "did not finish" in cluster.run("warmpod", "gc").stderr
    assert namespace.snapshots() == [snapshot]

    assert [(gone["id"], gone["why"]) for gone in cluster.warmpod_json("gc")] == [
        (snapshot["id"], "Secret changed")
    ]


@pytest.mark.slow
def test_nothing_is_captured_that_would_name_no_cluster(namespace):
    uncaptured = template("plain", annotations={"warmpod.io/snapshot": "restore"})
    serving = expect.missed(namespace.start(uncaptured))

    with cluster.stopped("kube-apiserver"):
        refused = cluster.run("warmpod", "capture", serving, check=False)

    assert "cluster, namespace or Secrets cannot be read" in refused.stderr
    assert namespace.snapshots() == []
    cluster.run("warmpod", "capture", serving)
    assert len(namespace.snapshots()) == 1


@pytest.mark.slow
def test_gc_removes_the_snapshots_of_an_earlier_namespace_of_the_same_name():
    first = cluster.Namespace()
    expect.captured(first.start(template("plain")))
    with cluster.stopped("warmpod"):
        cluster.kubectl("-n", first.name, "delete", "pods", "--all", "--force")
        cluster.kubectl("delete", "namespace", first.name)
        again = cluster.Namespace(first.name)

        assert [gone["why"] for gone in cluster.warmpod_json("gc")] == ["namespace deleted"]

    assert again.snapshots() == []
