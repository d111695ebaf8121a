"""Whole starts, and the proxy. A case records its runs, and yields each target and if it is met."""

import json
import os
import re
import time
from functools import partial

from integration import cluster, expect, gpus, model, timing
from integration.bench.running import RUNS, by_turns, inside, restores, start, warm_memory
from integration.standin import build

FILE_COUNT = 10_000
GPU_COPY_MS = 1000
# One token takes every weight through the CPU.
FIRST_TOKEN = "/generate?prompt=Hi&tokens=1"


def model_server(namespace, record):
    model.load()
    plain, annotated = model.template({}), model.template(cluster.AUTO)
    warmed = model.template({**cluster.AUTO, "warmpod.io/warmup": f"http://:8000{FIRST_TOKEN}"})
    source = namespace.start(plain).ready()
    source.get(FIRST_TOKEN)
    inside("stock.py", "dump", source.container_id)
    variants = {
        "cold": lambda: start(namespace, plain, url=FIRST_TOKEN),
        "stock": lambda: float(inside("stock.py", "restore", FIRST_TOKEN)),
        "no-warmup": restores(namespace, annotated, url=FIRST_TOKEN),
        "warmpod": restores(namespace, warmed, url=FIRST_TOKEN),
        "capture": lambda: _capture(warmed),
    }
    median = record(by_turns(variants))
    ratio, both = median["cold"] / median["warmpod"], median["capture"] + median["warmpod"]
    yield f"{ratio:.1f} times as fast as cold (at least 12)", ratio >= 12
    yield f"a capture and a restore take {both:.2f} s (less than cold)", both < median["cold"]
    surveys = (cluster.warmpod_json("inspect", s["id"])["phases"] for s in namespace.snapshots())
    survey = 1000 * max(phases["capture"]["survey"] for phases in surveys)
    yield f"the survey adds {survey:.0f} ms to a capture (at most 100)", survey <= 100


def scale_up(namespace, record):
    model.load()
    plain, annotated = model.template({}), model.template(cluster.AUTO)
    start(namespace, annotated, "SnapshotCaptured")

    def created(template, event=None, url=FIRST_TOKEN):
        began, pod = time.monotonic(), namespace.create(template)
        pod.watch_until_ready().get(url)
        seconds = time.monotonic() - began
        if event:
            pod.event(event)
        pod.delete()
        return seconds

    variants = {
        "cold": lambda: created(plain),
        "warmpod": lambda: created(annotated, "SnapshotRestored"),
        "trivial": lambda: created(cluster.template("plain", annotations={}), url="/health"),
    }
    median = record(by_turns(variants, before=None))
    lag = median["warmpod"] - median["trivial"]
    yield f"{lag:.2f} s behind a pod that loads nothing (at most 1.1)", lag <= 1.1


def _capture(template):
    """From the donor's being ready until its snapshot is published."""
    namespace = cluster.Namespace()
    began = []
    seconds, _ = timing.timed(lambda: began.append(namespace.start(template)))
    created, store = time.time() - seconds, cluster.path("/var/lib/warmpod/store/snapshots")
    pattern = f"{namespace.name}/*/*/*/manifest.json"
    (file,) = cluster.wait_for(lambda: list(store.glob(pattern)), "the snapshot", pause=0.02)
    seconds = time.time() - created - json.loads(file.read_text())["cold_start_seconds"]
    expect.captured(began[0]).delete()
    namespace.delete()
    return seconds


def model_throughput(namespace, record):
    model.load()
    expect.captured(namespace.start(model.template(cluster.AUTO))).delete()
    pods = {
        "cold": namespace.start(model.template({})).ready(),
        "warmpod": expect.restored(namespace.start(model.template(cluster.AUTO))),
    }

    def generate(address):
        started = time.perf_counter()
        cluster.get(address, "/generate?prompt=Write+a+story&tokens=16")
        return time.perf_counter() - started

    variants = {name: lambda a=pod.addresses[0]: generate(a) for name, pod in pods.items()}
    median = record(by_turns(variants, before=None, runs=6 * RUNS))
    share = median["cold"] / median["warmpod"]
    yield f"a replica has {share:.1%} of a cold server's throughput (at least 98%)", share >= 0.98


def model_files(namespace, record):
    variants = {}
    for count in (1, FILE_COUNT):
        folder = f"/var/lib/shared/{namespace.name}-{count}"
        cluster.path(folder).mkdir(parents=True)
        for number in range(count):
            cluster.path(f"{folder}/shard-{number}").write_bytes(os.urandom(1024))
        volumes = [("/model", cluster.host_path(folder))]
        template = cluster.template("loader", "/model", str(count), volumes=volumes)
        variants[str(count)] = restores(namespace, template)
    median = record(by_turns(variants, before=None, runs=11))
    added = 1000 * (median[str(FILE_COUNT)] - median["1"])
    yield f"checking {FILE_COUNT} files adds {added:.0f} ms (at most 100)", added <= 100


def many_gpus(namespace, record):
    gpus.offer()
    delay = cluster.path(f"{gpus.SETTINGS}/copy-milliseconds")
    delay.write_text(str(GPU_COPY_MS))

    def compared(kind, is_direct=False, **options):
        # A job's processes are copied in turn, which takes longer than the test node allows.
        with cluster.configured("warmpod", gpu={"timeout": "1m", "custom_storage": is_direct}):
            variants = {
                f"{kind}{count}": restores(namespace, gpus.on_gpus(count, count, **options))
                for count in (1, 8)
            }
            median = record(by_turns(variants, before=None))
        ratio = median[f"{kind}8"] / median[f"{kind}1"]
        return f"{kind}8 takes {ratio:.2f} times as long as {kind}1 (at most 1.3)", ratio <= 1.3

    yield compared("")
    gpus.install_driver(build.WITH_JOBS)
    yield compared("job-", sharing="ipc")
    gpus.install_driver(build.WITH_CUSTOM_STORAGE)
    yield compared("job-direct-", is_direct=True, sharing="ipc")
    delay.unlink()


def gpu_zeros(namespace, record):
    """The driver faults in each page that the loader has not."""
    gpus.offer()
    env = {"MEBIBYTES": "1024"}
    variants = {
        name: restores(namespace, gpus.on_gpus(env={**env, "USES": name}))
        for name in ("zeros", "random")
    }
    median = record(by_turns(variants))
    ratio = median["zeros"] / median["random"]
    yield f"1 GiB of zeros takes {ratio:.2f} times as long as random bytes (at most 1)", ratio <= 1


def gpu_bulk(namespace, record):
    """`driver` is the fake driver's own copy from RAM to its GPU, as a wake from RAM times it."""
    gpus.offer()
    env = {"MEBIBYTES": "2048", "USES": "random"}
    sleepy = gpus.on_gpus(env=env, annotations={**cluster.AUTO, "warmpod.io/sleep-after": "1h"})
    sleepy["metadata"]["annotations"]["warmpod.io/snapshot"] = "restore"
    sleepy["metadata"]["annotations"]["warmpod.io/version"] = "never captured"

    def driver():
        pod = namespace.start(sleepy).ready()
        cluster.wait_for(
            lambda: not cluster.run("warmpod", "sleep", pod, check=False).returncode, "sleep"
        )
        warm_memory()
        cluster.run("warmpod", "wake", pod)
        number, unit = re.search(r"gpu ([\d.]+) (\w+)", pod.event("Awake")["message"]).groups()
        assert unit == "s"
        pod.delete()
        return float(number)

    def moving(restore):
        restore()
        newest = cluster.warmpod_json("inspect", namespace.snapshots()[0]["id"])
        return sum(newest["phases"]["last_restore"][phase] for phase in ("memory", "gpu"))

    for name, version in (("loader", build.VERSION), ("direct", build.WITH_CUSTOM_STORAGE)):
        gpus.install_driver(version)
        restore = restores(namespace, gpus.on_gpus(env=env))
        median = record(by_turns({"driver": driver, name: partial(moving, restore)}))
        ratio = median[name] / median["driver"]
        yield (
            f"{name} takes {ratio:.2f} times as long as the driver's copy (at most 1.3)",
            ratio <= 1.3,
        )


def cri_call(namespace, record):
    for pod in namespace.start_many(cluster.template("plain"), 5):
        pod.ready()
    median = record(json.loads(inside("calls.py")))
    added = 1000 * (median["warmpod"] - median["direct"])
    yield f"the proxy adds {added:.2f} ms (at most 1)", added <= 1
    status = cluster.path(f"/proc/{cluster.service_pid('warmpod')}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024
    yield f"the proxy's memory peaked at {peak:.0f} MiB (under 150)", peak < 150
