"""The proxy under load, and after a crash."""

import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from integration import cluster, cri, expect, timing
from integration.bench.running import RUNS

PODS, AT_ONCE = 100, 20
CYCLES = int(os.environ.get("WARMPOD_BENCH_CYCLES", "1000"))
_COUNTER = "warmpod_cri_call_seconds_count"
_CALLS = ["ListPodSandbox", "ListContainers", "ContainerStatus", "PodSandboxStatus", "Status"]


def _calls_so_far():
    lines = cluster.get("127.0.0.1", "/metrics", port=9478).splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(_COUNTER))


def _percentile_99(runs):
    return statistics.quantiles(runs, n=100)[98]


def _timed_calls(rate, seconds):
    """At a steady rate, whether or not earlier calls have been answered."""
    with cri.channel("direct") as direct, cri.channel("proxy") as proxy:
        one = cri.call(direct, "ListContainers").containers[0]
        ids = {"container_id": one.id, "pod_sandbox_id": one.pod_sandbox_id}
        requests = {name: cri.request(name, **ids) for name in _CALLS}
        runs = {"direct": [], "warmpod": []}

        def send(way, line, name):
            call, started = line.unary_unary(cri.path_of(name)), time.perf_counter()
            call(requests[name], timeout=30)
            runs[way].append(time.perf_counter() - started)

        with ThreadPoolExecutor(16) as pool:
            began, sent = time.monotonic(), []
            for number in range(int(2 * rate * seconds)):
                time.sleep(max(0, began + number / (2 * rate) - time.monotonic()))
                way = (("direct", direct), ("warmpod", proxy))[number % 2]
                sent.append(pool.submit(send, *way, _CALLS[number // 2 % len(_CALLS)]))
            for call in sent:
                call.result()
    return runs


def full_node(namespace, record):
    idle = cluster.template("plain", command=["sleep", "3600"], readinessProbe=None, annotations={})
    small = cluster.template(
        "plain",
        readinessProbe=None,
        annotations={**cluster.AUTO, "warmpod.io/ready": "tcp://:8000"},
    )
    expect.captured(namespace.start(small))
    for pod in namespace.start_many(idle, PODS - AT_ONCE - 1):
        pod.ready(timeout=300)

    began, most = time.monotonic(), 0
    pods = namespace.start_many(small, AT_ONCE)
    folders = cluster.path("/run/warmpod/containers")
    done = 0
    while done < AT_ONCE and time.monotonic() < began + 120:
        states = [json.loads(path.read_text()) for path in folders.glob("*/state.json")]
        phases = [state["phase"] for state in states]
        most = max(most, phases.count("Restoring"))
        # All but the source pod.
        done = phases.count("Verifying") + phases.count("Running") - 1
        time.sleep(0.02)
    record({"twenty": [time.monotonic() - began]})
    events = [pod.event(*expect.STARTED)["reason"] for pod in pods]
    restored = sum(
        pod.ready(timeout=120).restarts == 0
        for pod, e in zip(pods, events, strict=True)
        if e == "SnapshotRestored"
    )
    yield (
        f"{restored} of {AT_ONCE} restored among {PODS} pods, {most} at a time",
        restored == AT_ONCE,
    )

    time.sleep(10)
    before = _calls_so_far()
    time.sleep(20)
    usual = (_calls_so_far() - before) / 20
    runs = _timed_calls(10 * usual, 40)
    record(runs | {f"{way}-p99": [_percentile_99(times)] for way, times in runs.items()})
    added = _percentile_99(runs["warmpod"]) - _percentile_99(runs["direct"])
    yield (
        f"{added * 1000:.1f} ms more at the 99th percentile (5), at {10 * usual:.0f} calls/s",
        added <= 0.005,
    )
    namespace.delete()
    cluster.wait_for(lambda: not timing.addresses(), "the pods to go", 300)


def _footprint():
    pid = cluster.service_pid("warmpod")
    status = cluster.run("cat", f"/proc/{pid}/status").stdout
    descriptors = len(cluster.run("ls", f"/proc/{pid}/fd").stdout.split())
    return int(status.partition("VmRSS:")[2].split()[0]) << 10, descriptors


def cycles(namespace, record):
    """Three at a time. Each pod is annotated, and all but the first are restored."""
    annotations = {**cluster.AUTO, "warmpod.io/ready": "tcp://:8000"}
    command, footprints, runs = ["python3", "-B", "/app/plain.py"], [], []

    def cycle(number):
        sandbox, container = cri.configs(f"cycle-{number}", command, annotations, namespace.name)
        started = time.monotonic()
        ids = {"pod_sandbox_id": cri.call(line, "RunPodSandbox", config=sandbox).pod_sandbox_id}
        made = cri.call(line, "CreateContainer", **ids, config=container, sandbox_config=sandbox)
        ids["container_id"] = made.container_id
        cri.call(line, "StartContainer", **ids)
        if number:
            assert cluster.path(f"/run/warmpod/containers/{made.container_id}/restored").exists()
        else:
            cluster.wait_for(namespace.snapshots, "the capture")
        for name in ("StopContainer", "RemoveContainer", "StopPodSandbox", "RemovePodSandbox"):
            cri.call(line, name, **ids)
        return time.monotonic() - started

    with cluster.stopped("kubelet"), cri.channel("proxy") as line, ThreadPoolExecutor(3) as pool:
        cycle(0)
        # The first fifth fills caches and pools.
        for numbers in (range(1, CYCLES // 5 + 1), range(CYCLES // 5 + 1, CYCLES + 1)):
            runs += pool.map(cycle, numbers)
            time.sleep(5)
            footprints.append(_footprint())
    cluster.run("kubectl", "wait", "--for=condition=Ready", "node/node", "--timeout=120s")
    record({"cycle": runs})
    (memory, descriptors), (later, more) = footprints
    yield (
        f"memory went from {memory / 2**20:.1f} to {later / 2**20:.1f} MiB (at most 2 more)",
        later - memory <= 2 << 20,
    )
    # The pool of connections to the API server grows and shrinks by that many.
    yield f"descriptors went from {descriptors} to {more} (at most 4 more)", more <= descriptors + 4


def crash(_, record):
    """The node's init waits 0.2 s before it starts a service again, and systemd 0.1 s."""

    def answers():
        with cri.channel("proxy") as line:
            try:
                return cri.call(line, "Version")
            except grpc.RpcError:
                return None

    runs = []
    for _ in range(RUNS):
        cluster.run("kill", "-9", cluster.service_pid("warmpod"))
        killed = time.monotonic()
        cluster.wait_for(answers, "the proxy", pause=0.02)
        runs.append(time.monotonic() - killed)
        time.sleep(3)
    seconds = record({"back": runs})["back"]
    yield f"it serves again {seconds:.2f} s after a SIGKILL (1)", seconds <= 1
