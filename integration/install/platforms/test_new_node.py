"""As an autoscaler adds a node: a pod waits for it, and the node has a taint and nothing else."""

import base64
import json
import os

import pytest

from integration import cluster, expect, servers, sharing
from integration.machine import image, software
from integration.node import paths
from warmpod.transfer import crypto

TAINT = "startup-taint.cluster-autoscaler.kubernetes.io/warmpod"
HELM = [f"{paths.INSIDE_SOFTWARE}/helm/bin/helm", "-n", "kube-system", "upgrade", "--install"]


def roll_out(server, state="present"):
    values = {
        "image": {"repository": image.TAG.partition(":")[0]},
        "state": state,
        "config": "store.min_free = '1Gi'",
        "keySecret": "key",
        "stateDir": "/var/lib/nvme/warmpod",
        "store": {
            "url": f"s3://{servers.BUCKET}/nodes",
            "region": "eu-west-1",
            "endpoint": f"http://{server.address}",
            "secret": "login",
            "env": {"AWS_EC2_METADATA_DISABLED": "true"},
        },
    }
    chart = f"{paths.INSIDE_REPO}/configs/chart"
    cluster.run(*HELM, "warmpod", chart, "--values=-", stdin=json.dumps(values))


def await_ready():
    cluster.kubectl("-n", "kube-system", "rollout", "status", "ds/warmpod", "--timeout=120s")


def test_first_pod_of_a_new_node_is_restored(chart_image, namespace, tmp_path):
    software.helm()
    cluster.ensure_image(image.TAG, chart_image)
    key = base64.b64encode(os.urandom(crypto.KEY_BYTES)).decode()
    secret = ["-n", "kube-system", "create", "secret", "generic"]
    cluster.kubectl(*secret, "key", f"--from-literal=cluster.key={key}")
    login = {"AWS_ACCESS_KEY_ID": servers.USER, "AWS_SECRET_ACCESS_KEY": servers.PASSWORD}
    cluster.kubectl(*secret, "login", *(f"--from-literal={n}={v}" for n, v in login.items()))
    cluster.kubectl("label", "node", "node", "warmpod.io/install=true")
    with sharing.in_node(servers.s3, tmp_path) as server:
        roll_out(server)
        await_ready()
        source = expect.captured(namespace.start(sharing.slow_starter(5)))
        source.event("SnapshotShared")
        birth = source.get("/birth")
        source.delete()
        roll_out(server, "absent")
        await_ready()
        cluster.run("rm", "-r", "/var/lib/nvme")
        cluster.kubectl("-n", "kube-system", "delete", "ds/warmpod", "--cascade=foreground")
        cluster.kubectl("taint", "node", "node", f"{TAINT}:NoSchedule", "other=1:PreferNoSchedule")
        first = namespace.start(sharing.slow_starter(5))

        roll_out(server)

        first.event(*expect.STARTED, timeout=120)
        assert expect.restored(first).get("/birth") == birth
    assert [taint["key"] for taint in cluster.api("nodes/node")["spec"]["taints"]] == ["other"]
    pod = cluster.kubectl("-n", "kube-system", "get", "pods", "-o", "name").strip()
    token = cluster.kubectl(
        "-n", "kube-system", "exec", pod, "-c", "reconcile", "--", "cat", "/run/warmpod-tokens/api"
    )
    cluster.path("/run/token").write_text(token)
    with pytest.raises(RuntimeError, match="may only remove its startup taint"):
        cluster.run("warmpod", "untaint", "other", "--token-file", "/run/token")
