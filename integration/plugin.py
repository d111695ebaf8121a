"""Run `kubectl warmpod` on the node, as the administrator or as someone with fewer rights."""

import json

from integration import cluster


def run(*words, check=True):
    return cluster.run("kubectl", "warmpod", *words, check=check)


def read(*words):
    return json.loads(run(*words, "-o", "json").stdout)


def refusal(*words):
    done = run(*words, check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stderr


def listed(namespace, count=1, *words):
    """Once the node has reported that many."""

    def found():
        snapshots = read("ls", "-n", namespace.name, *words)
        return [snapshots] if len(snapshots) == count else None

    return cluster.wait_for(found, f"{count} snapshots in the report", 15)[0]


def user(name, role, *namespaces):
    """Returns the flag that acts as a user who has one of Kubernetes' usual roles there."""
    for namespace in namespaces:
        binding = "create", "rolebinding", name, f"--clusterrole={role}", f"--user={name}"
        cluster.kubectl("-n", namespace.name, *binding)
    return f"--as={name}"


def secret(namespace, name, **values):
    about = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
    namespace.apply({**about, "stringData": values})


def from_secret(name, key):
    return {"secretKeyRef": {"name": name, "key": key}}


def condition(pod):
    def found():
        conditions = pod.read()["status"].get("conditions", [])
        return next((each for each in conditions if each["type"] == "warmpod.io/Restored"), None)

    return cluster.wait_for(found, pod.story, 15)
