"""What the cases share. Variants run by turns, so that all of them see the same machine."""

import mmap
import os
from collections import defaultdict

from integration import cluster, timing
from integration.node import paths

RUNS = int(os.environ.get("WARMPOD_BENCH_RUNS", "5"))


def inside(script, *arguments):
    path = f"{paths.INSIDE_REPO}/integration/bench/{script}"
    return cluster.run("python3", path, *arguments).stdout


def warm_memory(size=3 << 30):
    """A virtual machine may hand idle memory back to its host, and then be slow to get it again."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def start(namespace, template, event=None, count=1, **options):
    """The seconds to the answer. The pods are gone afterwards."""
    pods, before = [], timing.addresses()
    seconds, _ = timing.timed(
        lambda: pods.extend(namespace.start_many(template, count)), pods=count, **options
    )
    for pod in pods:
        if event:
            pod.event(event)
        # A replica that is deleted while its readiness is being confirmed would leave work running.
        pod.ready()
    pods[0].kubectl("delete", "pod", "--force", "--grace-period=0", *(pod.name for pod in pods))
    cluster.wait_for(lambda: timing.addresses() <= before, "the pods to go")
    return seconds


def restores(namespace, template, **options):
    """Captures now. Returns what times a restore."""
    start(namespace, template, "SnapshotCaptured")
    return lambda **more: start(namespace, template, "SnapshotRestored", **options, **more)


def by_turns(variants, before=warm_memory, runs=RUNS):
    found = defaultdict(list)
    for turn in range(1 + runs):
        for name, measure in variants.items():
            if before:
                before()
            seconds = measure()
            # The first turn warms the caches.
            found[name] += [seconds] if turn else []
    return found
