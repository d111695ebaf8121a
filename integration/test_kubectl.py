"""What someone with no shell on a node can see and do."""

import json

import pytest

from integration import cluster, expect, plugin, sleeping
from integration.cluster import template
from integration.node import pki
from warmpod.kube import objects

AS_NODE = f"--kubeconfig={pki.FOLDER}/kubelet.conf"


def test_deployment_is_seen_by_its_condition_its_snapshot_and_its_figures(namespace):
    namespace.deploy("llm", template("plain", env={"START_SECONDS": "3"}))
    source = expect.captured(namespace.new_pod("llm"))
    cluster.kubectl("-n", namespace.name, "scale", "deployment/llm", "--replicas=2")
    replica = namespace.new_pod("llm", source)
    viewer = "-n", namespace.name, plugin.user("viewer", "view", namespace)

    replica.kubectl("wait", "--for=condition=warmpod.io/Restored", f"pod/{replica.name}")

    (snapshot,) = namespace.snapshots()
    cold, warm = plugin.condition(source), plugin.condition(replica.ready())
    assert (cold["status"], cold["reason"], warm["status"]) == ("False", "NoSnapshot", "True")
    assert snapshot["id"] in warm["message"] and " s" in warm["message"]

    def figures():
        found = plugin.read("status", *viewer, "-l", "app=llm")["workloads"]
        return (
            found
            and found[0]["median_restored_seconds"]
            and found[0]["median_cold_seconds"]
            and found
        )

    (workload,) = cluster.wait_for(figures, "both times to Ready")
    assert (workload["workload"], workload["hit_rate"]) == ("Deployment/llm", 0.5)
    assert workload["commonest_miss"] == "NoSnapshot"
    assert workload["median_restored_seconds"] < 3 < workload["median_cold_seconds"] < 30
    assert cluster.warmpod_json("status", "-n", namespace.name)["workloads"] == [workload]
    labels = f'pod_namespace="{namespace.name}",result="Restored",workload="Deployment/llm"}} 1.0'
    assert labels in cluster.get("127.0.0.1", "/metrics", 9478)
    (seen,) = plugin.read("ls", *viewer, "-l", "app in (llm, x)")
    assert (seen["id"], seen["nodes"], seen["restores"]) == (snapshot["id"], ["node"], 1)
    assert (seen["workload"], seen["last_used"]) == ("Deployment/llm", snapshot["last_used"])
    revision = replica.read()["metadata"]["labels"]["pod-template-hash"]
    assert (seen["revision"], seen["in_use"]) == (revision, True)
    assert plugin.read("ls", *viewer, "-l", "app!=llm") == []
    assert all(
        word in plugin.run("ls", "-A", "-o", "wide").stdout for word in ("app=llm", "python")
    )
    stories = plugin.read("explain", "deploy/llm", *viewer)
    assert {s["pod"]: s["restored"] for s in stories} == {str(source): False, str(replica): True}
    assert "SnapshotCaptured" in plugin.run("explain", source.name, *viewer).stdout
    assert "nothing blocks main" in plugin.run("check", "deploy/llm", *viewer).stdout
    assert "verb create on the resource snapshotrequests" in plugin.refusal("rm", *viewer)
    assert "verb list on the resource snapshotreports" in plugin.refusal("ls", "-A", viewer[2])

    here, short = ("-n", namespace.name), snapshot["id"][:6]
    assert plugin.read("inspect", short, *here) == cluster.warmpod_json("inspect", short)
    assert (
        plugin.run("inspect", short, *here).stdout
        == cluster.run("warmpod", "inspect", short).stdout
    )
    cluster.kubectl(*here, "delete", "deployment/llm", "--cascade=orphan")
    cluster.kubectl(*here, "delete", "replicasets,pods", "--all")
    cluster.wait_for(lambda: not plugin.read("ls", *here)[0]["in_use"], "the report")
    assert plugin.read("rm", "deploy/other", *here) == []
    assert "Would remove" in plugin.run("rm", "deploy/llm", "--dry-run", *here).stdout
    assert len(namespace.snapshots()) == 1
    assert plugin.read("rm", "deployments.apps/llm", *here)[0]["id"] == snapshot["id"]
    assert not namespace.snapshots()


@pytest.mark.slow
def test_administrator_examines_a_node_and_an_editor_cannot(namespace):
    (node,) = json.loads(plugin.run("doctor", "node/node", "-o", "json", check=False).stdout)

    on_the_node = json.loads(cluster.run("warmpod", "doctor", "--json", check=False).stdout)
    verdicts = [(found["check"], found["verdict"]) for found in node["checks"]]
    assert verdicts == [(found["check"], found["verdict"]) for found in on_the_node]
    assert ("runtime", "ok") in verdicts
    assert "verb create" in plugin.refusal("doctor", "node", plugin.user("e", "edit", namespace))
    metadata = {"name": "forged", "labels": {objects.NODE_LABEL: objects.label_of("node")}}
    about = {"apiVersion": objects.API_VERSION, "kind": "SnapshotRequest", "metadata": metadata}
    namespace.apply({**about, "spec": {"node": "node", "action": "doctor"}})
    forged = "-n", namespace.name, "snapshotrequest/forged"
    cluster.kubectl("wait", "--for=jsonpath={.status.phase}=Done", *forged)
    assert "only for a request in kube-system" in cluster.kubectl("get", "-o", "yaml", *forged)


def test_node_learns_the_account_of_a_pod_without_a_token_as_on_kubernetes_1_33(namespace):
    without = {"automountServiceAccountToken": False}
    pod = namespace.start(template("plain", annotations={}, pod=without)).ready()
    names = pod.namespace, pod.name, pod.read()["metadata"]["uid"]
    ask = f"""from warmpod.cri_proxy.clients.kube import *
print(Kube(Settings()).uid_in_token(Pod{names}, "default", AUDIENCES))"""
    account = cluster.api(f"namespaces/{namespace.name}/serviceaccounts/default")

    found = cluster.run("python3", "-c", ask.replace("AUDIENCES", "[]")).stdout

    assert found.strip() == account["metadata"]["uid"]
    with pytest.raises(RuntimeError, match="audience"):
        cluster.run("python3", "-c", ask.replace("AUDIENCES", "['']"))


def test_editor_changes_the_snapshots_of_one_namespace_alone(namespace):
    other = cluster.Namespace()
    pod, foreign = namespace.start(sleeping.template(mode="auto")), other.start(template("plain"))
    expect.captured(pod), expect.captured(foreign)
    editor = "-n", namespace.name, plugin.user("editor", "edit", namespace)
    (theirs,) = other.snapshots()

    taken = plugin.read("capture", pod.name, "--name", "tuned", *editor)
    plugin.run("pin", "tuned", *editor)

    assert {s["id"]: s["pinned"] for s in plugin.read("ls", *editor) if s["name"]} == {
        taken["id"]: True
    }
    assert plugin.read("sleep", pod.name, *editor)[0]["phases"] == {"main": "Asleep"}
    assert "is awake" in plugin.run("wake", pod.name, *editor).stdout
    assert "verb list on the resource" in plugin.refusal("rm", "-n", other.name, editor[2])
    spec = {"node": "node", "action": "rm", "names": [theirs["id"]]}
    metadata = {"name": "forged", "labels": {objects.NODE_LABEL: objects.label_of("node")}}
    about = {"apiVersion": objects.API_VERSION, "kind": "SnapshotRequest"}
    namespace.apply({**about, "metadata": metadata, "spec": spec})
    pod.kubectl("wait", "--for=jsonpath={.status.phase}=Done", "snapshotrequest/forged")
    assert plugin.run("rm", *editor).stdout.count("Removed") == 2
    assert (namespace.snapshots(), other.snapshots()) == ([], [theirs])
    assert pod.kubectl("get", "snapshotrequests", "-o", "name").count("\n") == 1
    other.delete()


def test_node_speaks_only_for_itself(namespace):
    about = {"apiVersion": objects.API_VERSION, "metadata": {"name": "second"}}
    report = json.dumps({**about, "kind": "SnapshotReport"})
    namespace.apply(
        {**about, "kind": "SnapshotRequest", "spec": {"node": "second", "action": "rm"}}
    )
    status = f"{objects.path(objects.REQUESTS, namespace.name, 'second')}/status"
    patch = f"""from warmpod.kube.api import *
Api(Settings()).call("PATCH", "{status}", {{"status": {{"phase": "Done"}}}}, MERGE)"""

    with pytest.raises(RuntimeError, match="only for itself"):
        cluster.kubectl(AS_NODE, "-n", namespace.name, "create", "-f-", stdin=report)
    with pytest.raises(RuntimeError, match="only for itself"):
        cluster.run("python3", "-c", patch)


@pytest.mark.slow
def test_pods_restore_and_namespaces_are_forgotten_without_the_custom_resources(namespace):
    definitions = "-f", f"{cluster.paths.INSIDE_REPO}/configs/chart/files/cluster.yaml"
    doomed = cluster.Namespace()
    cluster.kubectl("delete", *definitions)
    try:
        cluster.restart("warmpod")
        _, replica = expect.cloned(doomed, template("plain"))

        assert plugin.condition(replica)["status"] == "True"
        assert "install the chart" in plugin.refusal("ls")
        assert doomed.name not in cluster.run("warmpod", "gc").stdout
        cluster.kubectl("delete", "namespace", doomed.name, "--wait=false")
        assert "namespace deleted" in cluster.run("warmpod", "gc").stdout
    finally:
        cluster.kubectl("apply", *definitions)
        cluster.restart("warmpod")
