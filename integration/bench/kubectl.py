"""`kubectl warmpod` in a large cluster, and what reporting costs a node."""

import json
import re
import time
from contextlib import contextmanager

from integration import cluster, plugin
from integration.bench.running import by_turns, restores
from integration.node import paths
from warmpod.kube import objects

NODES, EACH = 500, 10
IDLE_SECONDS = 30
DEFINITIONS = "-f", f"{paths.INSIDE_REPO}/configs/chart/files/cluster.yaml"


def kubectl_ls(namespace, record):
    def snapshot(number):
        about = {"container": "server", "state": "ready", "size": 16 << 30, "restores": 3}
        names = {"workload": f"Deployment/llm-{number}", "image": "registry.example/llm:1.0"}
        times = {"created": int(time.time()) - number, "lastUsed": int(time.time())}
        return {"id": f"{number:012x}", "labels": {"app": "llm"}, **about, **names, **times}

    reports = [
        {
            "apiVersion": objects.API_VERSION,
            "kind": "SnapshotReport",
            "metadata": {"name": f"node-{node}"},
            "snapshots": [snapshot(node * EACH + number) for number in range(EACH)],
        }
        for node in range(NODES)
    ]
    document = json.dumps({"apiVersion": "v1", "kind": "List", "items": reports})
    cluster.kubectl("-n", namespace.name, "create", "--validate=false", "-f-", stdin=document)

    def listing(*flags):
        began, text = time.monotonic(), plugin.run("ls", "-A", *flags).stdout
        assert text.count("Deployment/llm-") == NODES * EACH
        return time.monotonic() - began

    variants = {"warmpod": listing, "json": lambda: listing("-o", "json")}
    seconds = max(record(by_turns(variants, before=None)).values())
    cluster.kubectl("delete", "--raw", objects.path(objects.REPORTS, namespace.name))
    yield f"{NODES * EACH} snapshots of {NODES} nodes in {seconds:.2f} s (under 3)", seconds < 3


def reporting(namespace, record):
    restore = restores(namespace, cluster.template("plain"))
    runs = {"warmpod": [], "without": []}
    for _ in range(2):
        with _unreported():
            runs["without"] += [restore() for _ in range(6)][1:]
        runs["warmpod"] += [restore() for _ in range(6)][1:]
    median = record(runs)
    added = 1000 * (median["warmpod"] - median["without"])
    yield f"reporting adds {added:.0f} ms to a restore (at most 15, its noise)", added <= 15
    with cluster.with_store(retention_check="5s"):
        time.sleep(10)
        before = _writes()
        time.sleep(IDLE_SECONDS)
        count = _writes() - before
    yield f"an idle node made {count:.0f} writes in {IDLE_SECONDS} s (none)", count == 0


@contextmanager
def _unreported():
    def restart():
        cluster.restart("warmpod")
        cluster.wait_for(cluster.resident, "the resident worker")

    cluster.kubectl("delete", *DEFINITIONS)
    restart()
    try:
        yield
    finally:
        cluster.kubectl("apply", *DEFINITIONS)
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        restart()


def _writes():
    """Of every kind that warmpod makes. The kubelet's own leases and node status are left out."""
    kinds = "snapshotreports|snapshotrequests|events|pods|selfsubjectreviews"
    line = rf'^apiserver_request_total.*resource="(?:{kinds})".*verb="(\w+)".* (\S+)$'
    found = re.findall(line, cluster.kubectl("get", "--raw", "/metrics"), re.MULTILINE)
    assert found
    return sum(float(count) for verb, count in found if verb not in ("GET", "LIST", "WATCH"))
