"""Saves and resumes over a link of a fixed rate."""

import os
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from integration import cluster, resuming, servers, sharing, timing
from integration.bench.bulk import MEBIBYTES, peak_of_workers
from integration.bench.running import RUNS, warm_memory
from integration.bench.stream import RATE
from integration.node import paths


@contextmanager
def _link(prefix):
    with (
        tempfile.TemporaryDirectory(dir=paths.CACHE) as folder,
        sharing.s3(Path(folder)) as server,
        cluster.with_store(shared=f"s3://{servers.BUCKET}/{prefix}"),
        sharing.linked(server, RATE) as link,
    ):
        yield link


def _settle():
    os.sync()
    warm_memory(5 << 30)


def resume(namespace, record):
    """`wire` is the time that the link needs for the bytes that it has carried."""
    template = resuming.stepper(MEBIBYTES, grace=120)
    runs = {"save": [], "resume": [], "wire": []}
    with _link("resume") as link, peak_of_workers() as peak:
        pods = [resuming.bare(namespace, template).ready()]
        for _ in range(1 + RUNS):
            before = pods[-1].get("/state")
            _settle()
            link.is_upward, link.carried, began = True, 0, time.time()
            cluster.api(f"namespaces/{namespace.name}/pods/bare", method="DELETE")
            resuming.saved(pods[-1], timeout=120)
            runs["save"].append(time.time() - began)
            runs["wire"].append(link.carried / RATE)
            cluster.wait_for(lambda: not timing.addresses(), "the pod to go")
            cluster.wait_for(lambda: "kind" not in pods[-1].read(), "the pod to go")
            sharing.forget_locally(namespace)
            _settle()
            link.is_upward = False
            seconds, _ = timing.timed(
                lambda: pods.append(resuming.bare(namespace, template)), since=timing.SANDBOX
            )
            runs["resume"].append(seconds)
            resuming.goes_on(pods[-1], before)
        pods[-1].kubectl("delete", "pod", "bare", "--grace-period=1")
    median = record({name: found[1:] for name, found in runs.items()})
    for name in ("save", "resume"):
        share = median["wire"] / median[name]
        yield f"the {name} has {share:.0%} of the link's rate (at least 85%)", share >= 0.85
    for command, size in peak.items():
        yield f"the {command} worker peaked at {size:.0f} MiB (under 256)", size < 256


def periodic_save(namespace, record):
    with _link("periodic") as link:
        link.is_upward = True
        pod = resuming.bare(namespace, resuming.stepper(MEBIBYTES, grace=1, every="10s")).ready()
        resuming.saved(pod, timeout=120)
        whole, link.carried = link.carried, 0
        pod.get("/change?share=0.05")
        seconds = float(re.search(r" in ([\d.]+) s", resuming.saved(pod, 1, timeout=120))[1])
        share = link.carried / whole
        pod.delete()
    record({"later": [seconds]})
    yield f"with 5% changed, a save uploads {share:.1%} (at most 10%)", share <= 0.1
