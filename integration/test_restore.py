"""The main job: the second replica starts from the first one's snapshot."""

from integration import cluster, expect
from integration.cluster import template


def test_replica_is_an_ordinary_container_with_the_donors_memory(namespace):
    donor, replica = expect.cloned(namespace, template("plain"))

    assert replica.get("/hostname") == replica.name
    assert replica.execute("cat", "/etc/hostname").strip() == replica.name
    replica.get("/say?text=hello")
    cluster.wait_for(lambda: sorted(replica.logs().split()) == ["HELLO", "hello"], "the log")
    assert donor.logs().split() == ["started"]
    assert "paused for" in donor.event("SnapshotCaptured")["message"]
    assert "SnapshotRestored" in replica.kubectl("describe", "pod", replica.name)
