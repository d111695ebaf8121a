"""The main job: the second replica starts from the first one's snapshot."""

import json

import pytest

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


def test_replicas_that_start_together_cause_one_capture(namespace):
    slow = template("plain", env={"START_SECONDS": "3"})
    pods = namespace.start_many(slow, 3)

    endings = [pod.event(*expect.CAPTURE_ENDED) for pod in pods]

    assert [event["reason"] for event in endings].count("SnapshotCaptured") == 1
    assert sum("CaptureInProgress" in event["message"] for event in endings) == 2
    misses = [pod.event("SnapshotMiss")["message"] for pod in pods]
    assert sum("Later pods will restore, because pod" in message for message in misses) == 2
    assert len(namespace.snapshots()) == 1
    for pod in namespace.start_many(slow, 3):
        expect.restored(pod)


@pytest.mark.slow
def test_modes_say_whether_to_restore_and_whether_to_capture(namespace):
    def start(mode, **more):
        annotations = {f"warmpod.io/{name}": value for name, value in more.items()}
        return namespace.start(
            template("plain", annotations={"warmpod.io/snapshot": mode, **annotations})
        )

    never_captured = expect.missed(start("restore"), "NoSnapshot")
    first = expect.captured(start(" Enabled "))
    second = expect.captured(start("capture"))
    (snapshot,) = namespace.snapshots()
    replica = expect.restored(start("restore", **{"from": snapshot["id"][:6]}))
    expect.missed(start("auto", **{"from": "ffffff"}), "no snapshot 'ffffff'")
    off = start("off").ready()

    assert replica.get("/birth") == second.get("/birth") != first.get("/birth")
    assert len(never_captured.events()) == 1
    assert off.events() == []


def test_snapshot_stays_in_its_namespace(namespace):
    expect.captured(namespace.start(template("plain")))
    (snapshot,) = namespace.snapshots()
    other = cluster.Namespace()

    named = other.start(template("plain", annotations={"warmpod.io/from": snapshot["id"]}))

    expect.missed(named, "NoSnapshot")
    other.delete()


def test_node_that_may_not_read_the_service_account_finds_it_in_a_token(namespace):
    """As before Kubernetes 1.34. Here the API server refuses because another account is named."""
    pod = namespace.start(template("plain", annotations={})).ready()
    script = f"""
import asyncio
from warmpod.cri_proxy.clients.kube import Kube, Pod, Settings
kube = Kube(Settings())
get, kube._get = kube._get, lambda kind, name, pod: get(kind, "another", pod)
pod = Pod({pod.namespace!r}, {pod.name!r}, {pod.read()["metadata"]["uid"]!r})
owner = asyncio.run(kube.owner(pod, "default", [""]))
print(owner.uid, owner.created)
"""

    account = cluster.api(f"namespaces/{namespace.name}/serviceaccounts/default")

    assert cluster.run("python3", "-c", script).stdout.split() == [account["metadata"]["uid"], "0"]


@pytest.mark.slow
def test_init_container_and_sidecars_start_as_usual(namespace):
    pod = template("plain", volumes=[("/scratch", {"emptyDir": {}})])
    main = pod["spec"]["containers"][0]

    def companion(name, then, **more):
        script = f"echo {name} $HOSTNAME >> /scratch/order; {then}"
        shared = {key: main[key] for key in ("image", "imagePullPolicy", "volumeMounts")}
        return {"name": name, "command": ["sh", "-c", script], **shared, **more}

    started = {"exec": {"command": ["grep", "early", "/scratch/order"]}, "periodSeconds": 1}
    pod["spec"]["containers"].append(companion("late", "exec sleep 1d"))
    pod["spec"]["initContainers"] = [
        companion("init", "true"),
        companion("early", "exec sleep 1d", restartPolicy="Always", startupProbe=started),
    ]

    _, replica = expect.cloned(namespace, pod)

    order = replica.get("/read?path=/scratch/order").splitlines()
    assert order == [f"{name} {replica.name}" for name in ("init", "early", "late")]
    assert [event["involvedObject"]["fieldPath"] for event in replica.events()] == [
        "spec.containers{main}"
    ]


@pytest.mark.slow
def test_static_pod_restores(namespace):
    pod = {"apiVersion": "v1", "kind": "Pod", **template("plain")}
    manifests = cluster.path("/etc/kubernetes/manifests")

    def start(name):
        pod["metadata"] |= {"name": name, "namespace": namespace.name}
        (manifests / f"{name}.json").write_text(json.dumps(pod))
        return cluster.Pod(namespace.name, f"{name}-node")

    try:
        expect.captured(start("first"))
        expect.restored(start("second"))
    finally:
        for manifest in manifests.iterdir():
            manifest.unlink()


@pytest.mark.slow
def test_without_an_api_server_the_ready_annotation_is_enough(namespace, no_api_server):
    ready = {**cluster.AUTO, "warmpod.io/ready": "http://:8000/health"}
    alive = {"httpGet": {"path": "/birth", "port": 8000}, "periodSeconds": 1, "failureThreshold": 2}
    env = {"POD_IP": cluster.field("status.podIP")}
    pod = template("plain", annotations=ready, env=env, livenessProbe=alive)
    unaided = namespace.start(template("plain")).ready()
    donor = namespace.start(pod).ready()
    cluster.wait_for(namespace.snapshots, "the capture")

    replica = namespace.start(pod).ready()

    assert replica.get("/birth") == donor.get("/birth")
    assert replica.get("/variable?name=POD_IP") == replica.addresses[0]
    assert replica.events() == []
    assert "PodUnknown" in cluster.run("warmpod", "explain", unaided).stdout


@pytest.mark.slow
def test_commands_list_inspect_and_remove_a_snapshot(namespace):
    donor, replica = expect.cloned(namespace, template("plain"))

    (listed,) = namespace.snapshots()
    folder = cluster.path(listed["path"])
    assert (listed["container"], listed["state"]) == ("main", "ready")
    assert listed["bytes"] > (folder / "checkpoint/pages-1.img").stat().st_size > 0
    assert folder.stat().st_mode & 0o077 == 0
    assert listed["id"] in cluster.run("warmpod", "ls").stdout
    assert donor.name in cluster.run("warmpod", "inspect", listed["id"][:8]).stdout

    cluster.run("warmpod", "rm", listed["id"])

    assert not folder.exists()
    assert replica.get("/health")
    expect.missed(namespace.start(template("plain")), "NoSnapshot")


@pytest.mark.slow
def test_restore_that_would_outlast_the_kubelets_call_gives_way_to_a_cold_start(
    namespace, impatient_kubelet
):
    """Without a restart to fall back on, a restore must end within the call."""
    slow = template("plain", env={"LIKE": "a large model"}, pod={"restartPolicy": "Never"})
    expect.captured(namespace.start(template("plain")))
    with cluster.delayed("checkpoint", 9):
        expect.captured(namespace.start(slow))

    expect.missed(namespace.start(slow), "DeadlineTooShort", "runtimeRequestTimeout: 2m")
    with cluster.delayed("restore", 600):
        late = namespace.start(template("plain"))
        expect.fell_back(late, "runtimeRequestTimeout", "stays in use")

    expect.restored(namespace.start(template("plain")))
