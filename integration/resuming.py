"""Pods with warmpod.io/resume, for the tests and the benchmark."""

import subprocess
from collections import defaultdict
from contextlib import contextmanager, suppress

from integration import cluster, expect
from integration.node import second

RESUME = {"warmpod.io/resume": "auto"}
IGNORING_DISRUPTIONS = {
    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
}


def stepper(mebibytes=1, grace=60, every=None, log=None, env=(), volumes=(), **more):
    """`log` is a folder of the node, in which all such pods log their steps."""
    annotations = RESUME | ({"warmpod.io/save-every": every} if every else {})
    volumes = [("/work", {"emptyDir": {}}), *volumes]
    if log:
        volumes.append(("/log", cluster.host_path(log)))
        env = {"LOG": "/log/steps.log", **dict(env)}
    options = {"annotations": annotations, "env": env, "volumes": volumes} | more
    return with_grace(cluster.template("stepper", str(mebibytes), **options), grace)


def with_grace(template, seconds):
    template["spec"]["terminationGracePeriodSeconds"] = seconds
    return template


def _labelled(template, **spec):
    metadata = {**template["metadata"], "labels": {"app": "moving"}}
    return {"metadata": metadata, "spec": template["spec"] | spec}


def stateful_set(namespace, template, replicas=1):
    selector = {"matchLabels": {"app": "moving"}}
    spec = {"replicas": replicas, "selector": selector, "template": _labelled(template)}
    about = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "set"}}
    namespace.apply({**about, "spec": spec})


def job(namespace, template, **more):
    spec = {"template": _labelled(template, restartPolicy="Never"), **more}
    namespace.apply(
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": spec}
    )


def bare(namespace, template, name="bare"):
    pod = _labelled(template)
    pod["metadata"]["name"] = name
    made = cluster.api(f"namespaces/{namespace.name}/pods", pod)
    return cluster.Pod(namespace.name, name, made["metadata"]["uid"])


def next_pod(namespace, *known):
    def others():
        pods = cluster.api(f"namespaces/{namespace.name}/pods?labelSelector=app=moving")["items"]
        return [p["metadata"] for p in pods if p["metadata"]["uid"] not in {k.uid for k in known}]

    found = cluster.wait_for(others, "the next pod", 120)[0]
    return cluster.Pod(namespace.name, found["name"], found["uid"])


def saved(pod, nth=0, timeout=60):
    event = pod.event("Saved", "NotSaved", nth=nth, timeout=timeout)
    assert event["reason"] == "Saved", pod.story()
    return event["message"]


def resumed(pod, timeout=90):
    assert "Resumed from save" in pod.event(*expect.STARTED, timeout=timeout)["message"], (
        pod.story()
    )
    return pod


def goes_on(pod, before):
    """`before` is a state that the stepper had in an earlier pod."""
    now = resumed(pod).ready().get("/state")
    assert (now["life"], now["is_whole"], pod.restarts) == (before["life"], True, 0)
    assert now["steps"] > before["steps"] and now["names"] == [pod.name, pod.name]
    return now


def drain(namespace, pod, *earlier):
    """Returns the pod that takes its place, on the other node."""
    node = pod.read()["spec"]["nodeName"]
    with cordoned(node):
        flags = "--pod-selector=app=moving", "--delete-emptydir-data", "--force"
        cluster.kubectl("drain", node, *flags)
        successor = next_pod(namespace, pod, *earlier)
        cluster.wait_for(lambda: successor.read().get("spec", {}).get("nodeName"), "its node")
    assert successor.read()["spec"]["nodeName"] != node
    return successor


@contextmanager
def cordoned(node):
    cluster.kubectl("cordon", node)
    try:
        yield
    finally:
        cluster.kubectl("uncordon", node)


def steps_by_life(folder):
    lives = defaultdict(list)
    for line in (folder / "steps.log").read_text().splitlines():
        life, step = line.split()
        lives[life].append(step)
    return lives


def has_run_once(steps):
    """No step was taken twice or left out, and none after the program had been told to stop."""
    taken = steps[:-1] if steps[-1] == "SIGTERM" else steps
    return taken == [str(number + 1) for number in range(len(taken))]


@contextmanager
def cut_off_second_node():
    """Its kubelet and its proxy stand still. Yields a function that lets the proxy go on."""

    def signal(name, service):
        script = f'kill -{name} "$(cat /run/services/{service}.pid)"'
        subprocess.run([cluster.NODE_EXEC, "sh", "-c", script], env=second.ENVIRONMENT, check=True)

    services = "kubelet", "warmpod"
    for service in services:
        signal("STOP", service)
    try:
        yield lambda: signal("CONT", "warmpod")
    finally:
        for service in services:
            signal("CONT", service)


def answers(address):
    with suppress(OSError):
        return cluster.get(address, "/state", timeout=1)
    return None
