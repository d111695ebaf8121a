"""A node that has nothing restores while it fetches."""

from types import SimpleNamespace

import pytest

from integration import cluster, expect, servers, sharing

MEBIBYTES = 512
RATE = 100e6


@pytest.fixture(scope="module")
def s3(node, tmp_path_factory):
    with (
        sharing.s3(tmp_path_factory.mktemp("s3")) as server,
        cluster.with_store(shared=f"s3://{servers.BUCKET}/streams"),
    ):
        yield server


@pytest.fixture(scope="module")
def source(s3):
    namespace = cluster.Namespace()
    # A restore is expected to take as long as the dump did, and so it begins early.
    with cluster.delayed("checkpoint", 5):
        pod = expect.captured(namespace.start(cluster.template("bulk", str(MEBIBYTES))))
    pod.event("SnapshotShared")
    (found,) = namespace.snapshots()
    naming = cluster.template("bulk", str(MEBIBYTES), annotations={"warmpod.io/from": found["id"]})
    yield SimpleNamespace(
        namespace=namespace, id=found["id"], naming=naming, memory=pod.get("/touch")
    )
    namespace.delete()


@pytest.fixture
def link(s3, source):
    if source.namespace.snapshots():
        sharing.forget_locally(source.namespace)
    with sharing.linked(s3, RATE) as made:
        made.allowance = 0.8 * (MEBIBYTES << 20)
        yield made
    cluster.kubectl("-n", source.namespace.name, "delete", "pods", "--all")


def await_restores(count):
    states = cluster.path("/run/warmpod/containers")

    def restoring():
        return sum("restore-memory" in log.read_text() for log in states.glob("*/wrapper.log"))

    cluster.wait_for(lambda: restoring() >= count, "the restores to begin")


@pytest.mark.slow
def test_pods_restore_from_one_download_while_it_goes_on(source, link):
    pods = source.namespace.start_many(source.naming, 2)

    await_restores(2)
    link.allowance *= 2

    assert [expect.restored(pod).get("/touch") for pod in pods] == [source.memory] * 2
    assert link.carried < 1.1 * (MEBIBYTES << 20)
    cluster.wait_for(source.namespace.snapshots, "the node's own copy")
    assert cluster.warmpod_json("verify", source.id)[0]["ok"]


@pytest.mark.slow
def test_store_that_stalls_half_way_costs_a_cold_start(source, link):
    pod = expect.fell_back(source.namespace.start(source.naming), "FetchTooSlow", "stalled")

    assert pod.get("/touch") != source.memory
    link.allowance *= 2
    assert expect.restored(source.namespace.start(source.naming)).get("/touch") == source.memory


@pytest.mark.slow
def test_store_that_lies_half_way_costs_a_cold_start(source, link):
    # The fetch fails after CRIU's images were verified, and before CRIU reads them.
    with cluster.delayed("restore", 4) as has_begun:
        pod = source.namespace.start(source.naming)
        cluster.wait_for(has_begun.exists, pod.story)
        link.lies = True
        link.allowance *= 2
        expect.fell_back(pod, "SnapshotDamaged", "was altered")

    assert pod.get("/touch") != source.memory
    assert source.namespace.snapshots() == []
