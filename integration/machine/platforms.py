"""What the tests of each platform share: its kubelet's login, and the job that must work."""

import json

from integration import cluster, expect
from integration.node import pki

PLUGIN = "/home/kubernetes/bin/login-plugin"


def write(path, text, mode=0o644):
    (file := cluster.path(path)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(mode)


def log_in_by_plugin(kubeconfig, version, status):
    """The kubelet's only credentials come from a plugin, which wants to be told its version."""
    name = f"client.authentication.k8s.io/{version}"
    answer = json.dumps({"apiVersion": name, "kind": "ExecCredential", "status": status})
    check = f'case $KUBERNETES_EXEC_INFO$1$REGION in *"{name}"*--cachehere) ;; *) exit 1;; esac'
    write(PLUGIN, f"#!/bin/sh\n{check}\ncat <<'END'\n{answer}\nEND\n", 0o700)
    usual = cluster.path(f"{pki.FOLDER}/kubelet.conf")
    document = json.loads(usual.read_text())
    plugin = {
        "apiVersion": name,
        "command": PLUGIN,
        "args": ["--cache"],
        "interactiveMode": "Never",
    }
    document["users"][0]["user"] = {"exec": plugin | {"env": [{"name": "REGION", "value": "here"}]}}
    write(kubeconfig, json.dumps(document))
    flags = cluster.path("/var/lib/kubelet/kubeadm-flags.env")
    flags.write_text(flags.read_text().replace(f"{pki.FOLDER}/kubelet.conf", kubeconfig))
    usual.unlink()
    cluster.run("systemctl", "restart", "kubelet")


def doctor():
    found = json.loads(cluster.run("warmpod", "doctor", "--json", check=False).stdout)
    return {item["check"]: item["detail"] for item in found if item["verdict"] == "fail"}


def main_job(namespace, **more):
    """A passing doctor means that a pod is restored."""
    assert not (failed := doctor()), failed
    return expect.cloned(namespace, cluster.template("plain", **more))
