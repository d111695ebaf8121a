"""Each case measures its variants by turns, so that all of them see the same machine."""

import json
import os
import re
from collections import defaultdict

from integration import cluster, gpus, model, timing
from integration.node import paths

RUNS = 11
FILE_COUNT = 10_000
GPU_COPY_MS = 1000


def _inside(script, *arguments):
    return cluster.run(
        "python3", f"{paths.INSIDE_REPO}/integration/bench/{script}", *arguments
    ).stdout


def _start(namespace, template, event=None):
    pods = []
    seconds, _ = timing.timed(lambda: pods.append(namespace.start(template)))
    if event:
        pods[0].event(event)
    # A replica that is deleted while its readiness is being confirmed would leave work running.
    pods[0].ready().delete()
    return seconds


def model_server():
    model.load()
    namespace = cluster.Namespace()
    plain, annotated = model.template({}), model.template(cluster.AUTO)
    _start(namespace, annotated, "SnapshotCaptured")
    source = namespace.start(plain).ready()
    _inside("stock.py", "dump", source.container_id)
    variants = {
        "cold": lambda: _start(namespace, plain),
        "stock": lambda: float(_inside("stock.py", "restore")),
        "warmpod": lambda: _start(namespace, annotated, "SnapshotRestored"),
    }
    runs = _by_turns(variants)
    namespace.delete()
    return runs


def _model_server_targets(median):
    ratio, gap = median["cold"] / median["warmpod"], median["warmpod"] - median["stock"]
    yield f"{ratio:.1f} times as fast as cold (at least 4)", ratio >= 4
    yield f"{gap:.2f} s behind stock (at most 0.3)", gap <= 0.3


def model_files():
    namespace, variants = cluster.Namespace(), {}
    for count in (1, FILE_COUNT):
        inside = f"/var/lib/shared/{namespace.name}-{count}"
        cluster.path(inside).mkdir(parents=True)
        for number in range(count):
            cluster.path(f"{inside}/shard-{number}").write_bytes(os.urandom(1024))
        volumes = [("/model", cluster.host_path(inside))]
        template = cluster.template("loader", "/model", str(count), volumes=volumes)
        _start(namespace, template, "SnapshotCaptured")
        variants[str(count)] = lambda t=template: _start(namespace, t, "SnapshotRestored")
    runs = _by_turns(variants)
    namespace.delete()
    return runs


def _model_files_targets(median):
    added = 1000 * (median[str(FILE_COUNT)] - median["1"])
    yield f"checking {FILE_COUNT} files adds {added:.0f} ms (at most 100)", added <= 100


def many_gpus():
    gpus.offer()
    delay = cluster.path(f"{gpus.SETTINGS}/copy-milliseconds")
    delay.write_text(str(GPU_COPY_MS))
    namespace, variants = cluster.Namespace(), {}
    for count in (1, 8):
        template = gpus.on_gpus(count, count)
        _start(namespace, template, "SnapshotCaptured")
        variants[str(count)] = lambda t=template: _start(namespace, t, "SnapshotRestored")
    runs = _by_turns(variants)
    namespace.delete()
    delay.unlink()
    return runs


def _many_gpus_targets(median):
    ratio = median["8"] / median["1"]
    yield f"8 GPUs take {ratio:.2f} times as long as one (at most 1.3)", ratio <= 1.3


def cri_call():
    namespace = cluster.Namespace()
    for pod in namespace.start_many(cluster.template("plain"), 5):
        pod.ready()
    runs = json.loads(_inside("calls.py"))
    namespace.delete()
    return runs


def _cri_call_targets(median):
    added = 1000 * (median["warmpod"] - median["direct"])
    yield f"the proxy adds {added:.2f} ms (at most 1)", added <= 1
    status = cluster.path(f"/proc/{cluster.service_pid('warmpod')}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024
    yield f"the proxy's memory peaked at {peak:.0f} MiB (under 150)", peak < 150


def _by_turns(variants):
    runs = defaultdict(list)
    for turn in range(1 + RUNS):
        for name, measure in variants.items():
            seconds = measure()
            # The first turn warms the caches.
            runs[name] += [seconds] if turn else []
    return runs


CASES = {
    "model-server": (model_server, _model_server_targets),
    "model-files": (model_files, _model_files_targets),
    "many-gpus": (many_gpus, _many_gpus_targets),
    "cri-call": (cri_call, _cri_call_targets),
}
