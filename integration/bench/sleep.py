"""Sleeping containers. A case records its runs, and yields each target and whether it is met."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from integration import cluster, expect, gpus, model, sleeping
from integration.bench.running import RUNS, by_turns, start
from integration.bench.starts import FIRST_TOKEN

RATE, SECONDS = 6000, 10
# Sends requests at that rate, 20 at a time on each tick, and prints the rate that it reached.
LOAD = f"""
import socket, sys, time
lines = [socket.create_connection((sys.argv[1], 8000)) for _ in range(20)]
began, count = time.monotonic(), 0
while (now := time.monotonic()) < began + {SECONDS}:
    time.sleep(max(0, began + count / {RATE} - now))
    for line in lines:
        line.sendall(b"GET /count HTTP/1.1\\r\\n\\r\\n")
    for line in lines:
        while b"\\r\\n\\r\\n" not in line.recv(4096):
            pass
    count += len(lines)
print(count / (time.monotonic() - began))
"""


def _timed(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def wake(namespace, record):
    model.load()
    start(namespace, model.template(cluster.AUTO), "SnapshotCaptured")
    ram, disk = (
        expect.restored(namespace.start(model.template(sleeping.annotations("1h", depth))))
        for depth in ("ram", "disk")
    )

    def first_token(pod, is_asleep=True):
        address = pod.addresses[0]
        if is_asleep:
            sleeping.put_to_sleep(pod)
        return _timed(cluster.get, address, FIRST_TOKEN)

    variants = {
        "cold": lambda: start(namespace, model.template({}), url=FIRST_TOKEN),
        "warmpod": lambda: first_token(disk),
        "ram": lambda: first_token(ram),
        "awake": lambda: first_token(ram, False),
    }
    median = record(by_turns(variants))
    ratio, added = median["cold"] / median["warmpod"], 1000 * (median["ram"] - median["awake"])
    yield f"a wake from disk is {ratio:.1f} times as fast as cold (at least 10)", ratio >= 10
    yield f"a wake from RAM adds {added:.0f} ms (under 50)", added < 50


def sleep_requests(namespace, record):
    pod = sleeping.put_to_sleep(namespace.start(sleeping.template("1h", "disk")).ready())
    began, answers = time.perf_counter(), sleeping.requests_across_sleeps(pod, 1000, 100)
    record({"warmpod": [time.perf_counter() - began]})
    wrong = len(set(answers) ^ set(range(1, 1001))) + pod.restarts
    yield f"{wrong} of 1,000 requests across 100 sleeps are lost or repeated (none)", not wrong


def sleep_turns(namespace, record):
    gpus.offer()
    pods = sleeping.sharing_a_gpu(namespace, 5)
    right = {pod: pod.get("/devices") for pod in pods}

    def ask(pod):
        address, answers = pod.addresses[0], []
        times = [
            _timed(lambda: answers.append(cluster.get(address, "/devices"))) for _ in range(20)
        ]
        return max(times), answers.count(right[pod])

    with ThreadPoolExecutor(len(pods)) as pool:
        waits, counts = zip(*pool.map(ask, pods), strict=True)
    cluster.path(f"{gpus.SETTINGS}/gpu-mebibytes").unlink()
    cluster.path(f"{gpus.SETTINGS}/next").unlink()
    record({"warmpod": waits})
    yield f"{sum(counts)} of 100 answers are right (all)", sum(counts) == 100
    yield f"the longest wait is {max(waits):.1f} s (under 30)", max(waits) < 30


def awake_throughput(namespace, record):
    model.load()
    pods = {
        "plain": namespace.start(model.template({})).ready(),
        "warmpod": namespace.start(model.template(sleeping.annotations("1h"))).ready(),
    }
    url = "/generate?prompt=Write+a+story&tokens=16"
    variants = {
        name: lambda address=pod.addresses[0]: _timed(cluster.get, address, url)
        for name, pod in pods.items()
    }
    median = record(by_turns(variants, before=None, runs=6 * RUNS))
    share = median["plain"] / median["warmpod"]
    yield f"it has {share:.1%} of a plain pod's throughput (at least 98%)", share >= 0.98


def watch_cost(namespace, record):
    pod = namespace.start(sleeping.template("1h")).ready()
    cluster.wait_for(lambda: sleeping.condition(pod), pod.story)
    stat = cluster.path(f"/proc/{cluster.shim_pid('sleep', pod.container_id)}/stat")

    def cpu_seconds():
        fields = stat.read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before = cpu_seconds()
    rate = float(cluster.run("python3", "-c", LOAD, pod.addresses[0]).stdout)
    used = record({"warmpod": [cpu_seconds() - before]})["warmpod"]
    text = f"at {rate:.0f} requests a second, watching takes {used / SECONDS:.1%} of a core (2%)"
    yield text, used / SECONDS <= 0.02 and rate >= 0.95 * RATE
