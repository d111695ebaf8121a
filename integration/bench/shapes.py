"""Pods that are shaped like public charts, from `kubectl scale` until they are Ready and answer."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial

from integration import cluster, expect, shapes
from integration.bench.running import RUNS, by_turns

LOAD = 40
WEIGHTS = 10 << 30
_FOLDER = "/var/lib/bench-shapes"


def chart_shapes(namespace, record):
    annotated = shapes.charts(LOAD, cluster.AUTO, _FOLDER)
    plain = shapes.charts(LOAD, {}, f"{_FOLDER}/cold")
    for name in annotated:
        # Some differ only in their probes, and would share a snapshot.
        annotated[name]["metadata"]["annotations"]["warmpod.io/version"] = name
        namespace.deploy(f"cold-{name}", plain[name], 0)
        namespace.deploy(name, annotated[name], 0)

    def cold_and_source(turn, name):
        # Cold pods only sleep while they load, so they overlap once they have been made.
        time.sleep(3 * turn)
        seconds, pod = _scaled(namespace, name, [])
        if name in annotated:
            assert pod.event(*expect.CAPTURE_ENDED)["reason"] == "SnapshotCaptured", pod.story()
        return seconds, pod

    names = [*annotated, *(f"cold-{name}" for name in plain)]
    with ThreadPoolExecutor(len(names)) as threads:
        first = dict(
            zip(names, threads.map(cold_and_source, range(len(names)), names), strict=True)
        )
    for name, template in annotated.items():
        source, runs = first[name][1], []
        for _ in range(RUNS):
            seconds, pod = _scaled(namespace, name, [source])
            assert pod.get("/birth") == source.get("/birth"), pod.story()
            runs.append(seconds)
            _scale(namespace, name, 1)
            cluster.wait_for(lambda pod=pod: "kind" not in pod.read(), "the pod to go")
        median = record({f"{name} cold": [first[f"cold-{name}"][0]], name: runs})
        ratio = median[f"{name} cold"] / median[name]
        target = 3 if "startupProbe" in template["spec"]["containers"][0] else 10
        yield f"{name}: {ratio:.1f} times as fast as cold (at least {target})", ratio >= target
    cluster.run("rm", "-rf", _FOLDER)


def startup_probe(namespace, record):
    template = shapes.engine(startupProbe=shapes.probe(10), readinessProbe=shapes.probe(10))
    namespace.deploy("slow", template, 0)
    source = expect.captured(_scaled(namespace, "slow", [])[1])

    def restored(policy):
        with policy():
            seconds, pod = _scaled(namespace, "slow", [source])
        expect.restored(pod)
        _scale(namespace, "slow", 1)
        cluster.wait_for(lambda: "kind" not in pod.read(), "the pod to go")
        return seconds

    variants = {"as-it-is": nullcontext, "policy": partial(shapes.probe_policy, namespace)}
    median = record(by_turns({n: partial(restored, p) for n, p in variants.items()}, before=None))
    yield f"Ready after {median['policy']:.1f} s (at most 3)", median["policy"] <= 3


def _scale(namespace, name, replicas):
    cluster.kubectl("-n", namespace.name, "scale", f"deployment/{name}", f"--replicas={replicas}")


def _scaled(namespace, name, running):
    began = time.monotonic()
    _scale(namespace, name, len(running) + 1)
    pod = namespace.new_pod(name, *running).ready(timeout=180)

    def answers():
        with suppress(OSError):
            return pod.get("/health", timeout=2)

    cluster.wait_for(answers, "an answer", 180)
    return time.monotonic() - began, pod


def copied_weights(namespace, record):
    """The files have holes, which are read and hashed as any other bytes are."""
    templates = []
    for copy in ("first", "second"):
        folder = cluster.path(f"{_FOLDER}/{copy}")
        folder.mkdir(parents=True)
        (folder / "weights").write_text("index")
        for shard in range(5):
            (folder / f"shard-{shard}").touch()
            os.truncate(folder / f"shard-{shard}", WEIGHTS // 5)
        command = ["sh", "-c", "head -qc1 /models/shard-*; exec python3 -B /app/engine.py"]
        volume = cluster.host_path(f"{_FOLDER}/{copy}")
        templates.append(shapes.engine(models=volume, command=command))
    namespace.start(templates[0]).event("SnapshotCaptured", timeout=300)

    def plan_time(template):
        (pod := namespace.start(template)).event(*expect.STARTED, timeout=120)
        expect.restored(pod).delete()
        (snapshot,) = namespace.snapshots()
        return cluster.warmpod_json("inspect", snapshot["id"])["phases"]["last_restore"]["plan"]

    once = plan_time(templates[1])
    again = [plan_time(templates[1]) for _ in range(RUNS)]
    median = record({"first": [once], "later": again})
    cluster.run("rm", "-rf", _FOLDER)
    took = 1000 * median["later"]
    yield f"a later pod's whole plan takes {took:.0f} ms (under 100)", took < 100
