"""Snapshots that an operator moves or takes: exports, images, captures on demand, and the quota."""

import json

import pytest

from integration import cluster, expect, sharing
from integration.cluster import field, host_path, template
from integration.gpus import column, on_gpus

RESTORE = {"warmpod.io/snapshot": "restore"}


# A container that started cold has no agent.
WITHOUT_AGENT = {"warmpod.io/accept": "random-state"}


def naming(source):
    return {"warmpod.io/from": source}


@pytest.fixture
def share():
    """A shared folder on a small disk of its own."""
    cluster.run("sh", "-c", "mkdir -p /mnt/share && mount -t tmpfs -o size=64m tmpfs /mnt/share")
    try:
        with cluster.with_store(shared="/mnt/share", lease="1s"):
            yield cluster.path("/mnt/share")
    finally:
        cluster.run("umount", "--lazy", "/mnt/share")


def test_checkpointctl_reads_an_export_and_an_import_restores(namespace, shared):
    donor = expect.captured(namespace.start(template("plain")))
    (snapshot,), (sealed, plain) = namespace.snapshots(), (f"{shared[0]}/{n}.tar" for n in "ab")

    cluster.run("warmpod", "export", snapshot["id"], sealed)
    cluster.run("warmpod", "export", snapshot["id"], plain, "--plain")

    shown = cluster.run("checkpointctl", "show", sealed).stdout
    assert all(word in shown for word in ("main", snapshot["id"], "python", "containerd"))
    assert "python3" in cluster.run("checkpointctl", "inspect", "--ps-tree", plain).stdout
    birth = donor.get("/birth").encode()
    assert [birth in cluster.path(file).read_bytes() for file in (sealed, plain)] == [False, True]
    sharing.forget_locally(namespace)
    cluster.run("warmpod", "import", sealed)
    assert expect.restored(namespace.start(template("plain"))).get("/birth") == birth.decode()


@pytest.mark.slow
def test_pod_names_an_image(namespace, tmp_path):
    donor = expect.captured(namespace.start(template("plain")))
    key = cluster.path("/etc/warmpod/cluster.key")
    with sharing.registry(tmp_path) as registry:
        image = f"{registry.address}/team/llm:v1"
        wanting = template("plain", annotations=naming(image))
        expect.missed(namespace.start(wanting), "store.registries")
        with cluster.with_store(registries=[f"http://{registry.address}"]):
            cluster.run("warmpod", "push", namespace.snapshots()[0]["id"], image, "--plain")
            sharing.forget_locally(namespace)
            assert expect.restored(namespace.start(wanting)).get("/birth") == donor.get("/birth")

            sharing.forget_locally(namespace)
            key.unlink()
            expect.missed(namespace.start(wanting), "SnapshotUntrusted")
            assert namespace.snapshots() == []
            assert "on your word" in cluster.run("warmpod", "pull", image).stderr

    assert expect.restored(namespace.start(wanting)).get("/birth") == donor.get("/birth")
    changed = template("plain", annotations=naming(image), env={"NEW": "1"})
    expect.missed(namespace.start(changed), "env NEW differs")


@pytest.mark.slow
def test_altered_snapshot_is_refused_and_a_full_store_is_reported(share, namespace):
    donor = expect.captured(namespace.start(sharing.slow_starter(3)))
    donor.event("SnapshotShared")
    (snapshot,), (blob,) = namespace.snapshots(), share.glob("blobs/*/0")
    sharing.forget_locally(namespace)
    with blob.open("r+b") as file:
        file.write(b"other bytes")
    cluster.run("mount", "-o", f"remount,size={blob.stat().st_size + (1 << 20)}", "/mnt/share")

    pod = expect.missed(
        namespace.start(sharing.slow_starter(3)), f"snapshot {snapshot['id']} is damaged"
    )

    assert pod.get("/birth") != donor.get("/birth")
    assert "No space left" in expect.captured(pod).event("SnapshotNotShared", timeout=60)["message"]
    assert [found["id"] for found in cluster.warmpod_json("ls", "--shared")] == [snapshot["id"]]
    assert list(share.glob("*/*/draft-*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["replica", "cold"])
def test_capture_on_demand_is_used_only_where_it_is_named(namespace, shared, slow_dumps, origin):
    (shared[1] / "weights").write_text("v1")
    impatient = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1}
    volumes = [("/scratch", {"emptyDir": {}}), ("/model", host_path(shared[0]))]

    def pod(annotations):
        options = {"volumes": volumes, "livenessProbe": impatient, "annotations": annotations}
        return template(
            "plain", env={"READ": "/model/weights", "POD": field("metadata.name")}, **options
        )

    if origin == "replica":
        serving = expect.cloned(namespace, pod(cluster.AUTO))[1]
    else:
        serving = expect.missed(namespace.start(pod(RESTORE)))
    serving.get("/write?path=/scratch/request&text=private")
    line = cluster.connect(serving.addresses[0], 8000)

    said = cluster.run("warmpod", "capture", serving, "--name", "Tuned").stdout

    assert "may hold request data" in said and "warmpod.io/from: tuned" in said
    with line:
        line.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert b"200" in line.recv(100)
    named = naming("tuned")
    if origin == "cold":
        expect.missed(namespace.start(pod(named)), "Unsafe", "random-state")
        named |= WITHOUT_AGENT
    replica = expect.restored(namespace.start(pod(named)))
    assert replica.get("/read?path=/scratch/request") == "private"
    assert (replica.get("/birth"), replica.get("/hostname")) == (
        serving.get("/birth"),
        replica.name,
    )
    assert namespace.start(pod(RESTORE)).ready().execute("ls", "/scratch") == ""
    assert serving.restarts == 0
    assert (
        "already has the name"
        in cluster.run("warmpod", "capture", serving, "--name=tuned", check=False).stderr
    )
    kinds = [finding["kind"] for finding in cluster.warmpod_json("inspect", "tuned")["audit"]]
    assert ("files-unwatched" in kinds) == (origin == "cold")
    if origin == "replica":
        (shared[1] / "weights").write_text("v2")
        expect.missed(namespace.start(pod(naming("tuned"))), "FilesChanged")


@pytest.mark.slow
def test_capture_on_demand_holds_gpu_state_and_refuses_what_it_cannot_take(
    namespace, driver_faults
):
    plain, serving = namespace.start_all(
        [template("plain", annotations={}), on_gpus(annotations=RESTORE)]
    )
    refused = cluster.run("warmpod", "capture", plain.ready(), check=False)
    assert (refused.returncode, "warmpod.io/snapshot" in refused.stderr) == (1, True)

    taken = json.loads(cluster.run("warmpod", "capture", serving.ready(), "--json").stdout)

    replica = expect.restored(
        namespace.start(on_gpus(annotations=naming(taken["id"]) | WITHOUT_AGENT))
    )
    assert column(replica, "bytes") == column(serving, "bytes")
    assert column(replica, "gpu") != column(serving, "gpu")


@pytest.mark.slow
def test_proxy_removes_what_has_expired_by_itself(namespace):
    donor = expect.captured(namespace.start(template("plain")))
    pinned = expect.captured(namespace.start(template("plain", env={"KEEP": "1"})))
    kept, _ = (found["id"] for found in namespace.snapshots())
    cluster.run("warmpod", "pin", kept)
    donor.kubectl("delete", "pod", donor.name, pinned.name)

    with cluster.with_store(expire_after="1s"):
        cluster.wait_for(lambda: len(namespace.snapshots()) < 2, "the housekeeping")

    assert [found["id"] for found in namespace.snapshots()] == [kept]


@pytest.mark.slow
def test_quota_evicts_only_what_no_pod_uses(namespace):
    def version(number):
        return template("plain", env={"VERSION": str(number)})

    def ids():
        return {found["id"] for found in namespace.snapshots()}

    first = expect.captured(namespace.start(version(1)))
    (old,) = namespace.snapshots()
    with cluster.with_store(max_size=str(int(1.7 * old["bytes"]))):
        expect.not_captured(namespace.start(version(2)), "DiskFull", "store.max_size")
        assert ids() == {old["id"]}
        first.delete()

        expect.captured(namespace.start(version(2)))

    assert len(ids()) == 1 and old["id"] not in ids()
