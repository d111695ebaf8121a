"""Whatever goes wrong, the pod runs, with no restart counted and an event that names the cause."""

import pytest

from integration import cluster, expect
from integration.cluster import template
from warmpod.lifecycle.state_dir import StateDir
from warmpod.snapshot import ondisk

SEEDED = {
    "name": "seed",
    "image": cluster.images.PYTHON,
    "imagePullPolicy": "Never",
    "command": ["sh", "-c", "printf seed > /scratch/seed; touch /scratch/husk"],
    "volumeMounts": [{"name": "v1", "mountPath": "/scratch"}],
}


def folder_of(namespace):
    (found,) = namespace.snapshots()
    return cluster.path(found["path"])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({"warmpod.io/snapshot": "atuo"}, ["'atuo'", "the nearest is auto"]),
        ({"warmpod.io/snapshots": "auto"}, ["the nearest is warmpod.io/snapshot"]),
        ({**cluster.AUTO, "warmpod.io/containers": "mian"}, ["the nearest is main"]),
    ],
)
def test_wrong_annotation_starts_cold(namespace, annotations, words):
    pod = namespace.start(template("plain", annotations=annotations))

    expect.missed(pod, "BadAnnotation", *words)
    assert pod.events()[0]["type"] == "Warning"


@pytest.mark.parametrize(
    ("setting", "word"),
    [({"shareProcessNamespace": True}, "shareProcessNamespace"), ({"hostPID": True}, "hostPID")],
)
def test_pod_that_cannot_be_restored_starts_cold(namespace, setting, word):
    expect.missed(namespace.start(template("plain", pod=setting)), "Unsupported", word)


def test_pod_with_a_user_namespace_starts_cold(namespace):
    pod = namespace.start(template("plain", pod={"hostUsers": False}))

    expect.missed(pod, "Unsupported", "hostUsers")


def test_pod_without_a_probe_is_told_how_to_be_captured(namespace):
    pod = namespace.start(template("plain", readinessProbe=None))

    expect.not_captured(pod, "NoReadySignal", "warmpod.io/ready")


def test_runtime_handler_that_warmpod_does_not_wrap_starts_cold(namespace):
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    namespace.apply({**runtime, "metadata": {"name": "plain-runc"}})

    pod = namespace.start(template("plain", pod={"runtimeClassName": "plain-runc"}))

    expect.missed(pod, "NodeNotSetUp", "warmpod-runc")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "damage", "event"),
    [
        ("checkpoint/pages-1.img", flip_a_bit, expect.fell_back),
        ("checkpoint/files.img", lambda path: path.write_bytes(b""), expect.fell_back),
        ("rootfs-diff.tar", lambda path: path.unlink(), expect.fell_back),
        ("inputs.msgpack", flip_a_bit, expect.missed),
        ("manifest.json", flip_a_bit, expect.missed),
    ],
)
def test_damaged_snapshot_never_runs_and_is_replaced(namespace, name, damage, event):
    donor = expect.captured(namespace.start(template("plain")))
    damage(folder_of(namespace) / name)

    cold = event(namespace.start(template("plain")), "SnapshotDamaged", name)

    assert cold.get("/birth") != donor.get("/birth")
    assert cold.get("/hostname") == cold.name
    if event is expect.fell_back:
        assert namespace.snapshots()[0]["state"] == "set-aside"
        cold = namespace.start(template("plain"))
    expect.captured(cold)
    assert [found["state"] for found in namespace.snapshots()] == ["ready"]


def test_cold_start_after_a_criu_failure_sees_none_of_the_donors_files(namespace):
    pod = template(
        "files", volumes=[("/scratch", {"emptyDir": {}})], pod={"initContainers": [SEEDED]}
    )
    expect.captured(namespace.start(pod))
    folder = folder_of(namespace)
    manifest = ondisk.load(str(folder), "", "").manifest
    (folder / "checkpoint/core-1.img").write_bytes(b"not an image")
    ondisk.seal(ondisk.Layout(str(folder)), manifest)

    cold = expect.fell_back(namespace.start(pod), "RestoreFailed", "CRIU")

    assert cold.get("/hostname") == cold.name
    assert cold.get("/read?path=/scratch/seed") == "seedgrown"
    assert cold.get("/read?path=/etc/debian_version").count("changed") == 1
    assert "started" in cold.logs()
    state = StateDir(str(cluster.path(f"/run/warmpod/containers/{cold.container_id}")))
    assert state.snapshot_in_use() == ""


@pytest.mark.slow
def test_workload_that_cannot_be_dumped_serves_on_and_stops_paying(namespace):
    pod = template("uncapturable", "descriptor")

    for _ in range(2):
        assert expect.not_captured(namespace.start(pod), "DumpFailed", "userfaultfd").get("/health")

    expect.not_captured(namespace.start(pod), "CaptureBackoff", "2 attempts", "userfaultfd")
    assert namespace.snapshots() == []
    assert not any(cluster.path("/var/lib/warmpod/store/staging").iterdir())


@pytest.mark.slow
def test_files_that_cannot_be_saved_publish_nothing(namespace):
    pod = expect.not_captured(namespace.start(template("uncapturable", "device")), "/tmp/null")

    assert pod.get("/health")
    assert namespace.snapshots() == []


def test_snapshot_whose_replica_dies_is_set_aside(namespace):
    donor = expect.captured(namespace.start(template("mortal", "dies")))

    replica = namespace.start(template("mortal", "dies"))

    replica.event("SnapshotMiss")
    assert "exited" in replica.event("SnapshotSetAside", "SnapshotFallback")["message"]
    assert replica.ready().get("/birth") != donor.get("/birth")


@pytest.mark.slow
def test_snapshot_whose_replica_never_gets_ready_is_set_aside(namespace):
    expect.captured(namespace.start(template("mortal", "unready")))

    replica = namespace.start(template("mortal", "unready"))

    assert "HTTP status 500" in replica.event("SnapshotSetAside")["message"]
    assert namespace.snapshots()[0]["state"] == "set-aside"
    expect.missed(namespace.start(template("mortal", "unready")), "SnapshotUnusable")


@pytest.mark.slow
def test_snapshot_whose_replica_fails_its_liveness_probe_is_set_aside(namespace):
    probe = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1}
    pod = template("mortal", "unready", livenessProbe={**probe, "initialDelaySeconds": 2})
    donor = expect.captured(namespace.start(pod))

    replica = namespace.start(pod).ready(restarts=1)

    assert replica.event("SnapshotSetAside")
    assert replica.get("/birth") != donor.get("/birth")
