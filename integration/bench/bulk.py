"""Moving memory. A case records its runs, and yields each target and whether it is met."""

import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from integration import cluster, expect, timing
from integration.bench.running import by_turns, inside, restores, start, warm_memory
from integration.node import enter, paths

MEBIBYTES = 2048
TOUCH = "/touch"
SLOW_DISK = 500_000_000
_IDLE = 10


def _template(mebibytes=MEBIBYTES, *more, **options):
    return cluster.template("bulk", str(mebibytes), *more, **options)


def _stock(namespace, *arguments):
    """Dumps now. Returns what times a restore."""
    source = namespace.start(_template(*arguments, annotations={})).ready()
    inside("stock.py", "dump", source.container_id)
    return lambda *how: float(inside("stock.py", "restore", TOUCH, *how))


def _packs(namespace):
    return f"{namespace.snapshots()[0]['path']}/memory"


def _evict(*folders):
    for folder in folders:
        cluster.evict(cluster.path(folder))
    # The page cache will want some too.
    warm_memory(5 << 30)


def _memory_phase(namespace):
    """Of the restore that has just been timed."""
    (found,) = namespace.snapshots()
    return cluster.warmpod_json("inspect", found["id"])["phases"]["last_restore"]["memory"]


def _both(namespace, *arguments):
    return {
        "stock": _stock(namespace, *arguments),
        "warmpod": restores(namespace, _template(*arguments), url=TOUCH),
        "memory": lambda: _memory_phase(namespace),
    }


def _against_stock(median):
    ratio = median["stock"] / median["warmpod"]
    return f"{ratio:.2f} times as fast as stock (at least 3)", ratio >= 3


def bulk_cached(namespace, record):
    variants, packs = _both(namespace, MEBIBYTES), _packs(namespace)
    median = record(by_turns(variants | {"floor": lambda: float(inside("floor.py", packs))}))
    yield _against_stock(median)
    ratio = median["memory"] / median["floor"]
    yield f"the memory phase takes {ratio:.2f} times as long as floor (at most 1.5)", ratio <= 1.5


def bulk_idle(namespace, record):
    variants = _both(namespace, MEBIBYTES)
    del variants["memory"]
    record(by_turns(variants, before=lambda: time.sleep(_IDLE)))
    yield from ()


def bulk_shared(namespace, record):
    yield _against_stock(record(by_turns(_both(namespace, MEBIBYTES, "8"))))


def _against_read(median, variant):
    share = median["read"] / median[variant]
    return f"{variant} has {share:.0%} of the rate of a plain read (at least 85%)", share >= 0.85


def bulk_disk(namespace, record):
    variants, packs = _both(namespace, MEBIBYTES), _packs(namespace)
    variants["read"] = lambda: float(inside("plain_read.py", packs))
    median = record(by_turns(variants, before=lambda: _evict(packs, "/var/lib/stock/images")))
    yield _against_read(median, "memory")


def bulk_slow_disk(namespace, record):
    # From the sandbox, because reading starts there.
    restore = restores(namespace, _template(), url=TOUCH, since=timing.SANDBOX)
    packs = _packs(namespace)
    variants = {"read": lambda: float(inside("plain_read.py", packs)), "warmpod": restore}
    with _throttled(SLOW_DISK):
        median = record(by_turns(variants, before=lambda: _evict(packs)))
    yield _against_read(median, "warmpod")


@contextmanager
def _throttled(rate):
    """The node's own cgroup, and so its reads alone."""
    device = paths.STATE.stat().st_dev
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    disk = ((block.parent if (block / "partition").exists() else block) / "dev").read_text().strip()
    forms = {
        "blkio.throttle.read_bps_device": (f"{rate}", "0"),
        "io.max": (f"rbps={rate}", "rbps=max"),
    }
    files = [Path(top, name) for top in enter.read_record()["cgroups"] for name in forms]
    file = next(filter(Path.exists, files))
    file.write_text(f"{disk} {forms[file.name][0]}")
    try:
        yield
    finally:
        file.write_text(f"{disk} {forms[file.name][1]}")


def capture_pause(namespace, record):
    def stock():
        pod = namespace.start(_template(annotations={})).ready()
        container = pod.container_id
        cluster.run("rm", "-rf", "/var/lib/stock")
        pod.get("/warm")
        inside("stock.py", "dump", container)
        return pause_of(pod)

    def warmpod():
        annotations = {"warmpod.io/snapshot": "capture", "warmpod.io/warmup": "http://:8000/warm"}
        pod = namespace.start(_template(annotations=annotations))
        return pause_of(expect.captured(pod))

    def pause_of(pod):
        seconds = pod.get("/longest_pause")
        pod.delete()
        return seconds

    median = record(by_turns({"stock": stock, "warmpod": warmpod}, before=os.sync))
    ratio = median["warmpod"] / median["stock"]
    yield f"the pause is {ratio:.2f} times stock's (at most 1)", ratio <= 1


def bulk_sizes(namespace, record):
    with peak_of_workers() as peak:
        variants = {
            str(size): restores(namespace, _template(size), url=TOUCH) for size in (200, 2048)
        }
        for restore in variants.values():
            restore()
    median = record(by_turns(variants))
    growth = median["2048"] / median["200"]
    yield f"10.2 times the size takes {growth:.1f} times as long", growth <= 2048 / 200
    for command, size in peak.items():
        yield f"the shim's {command} peaked at {size:.0f} MiB (under 256)", size < 256
    status = cluster.path(f"/proc/{cluster.resident()}/status").read_text()
    idle = int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024
    yield f"the resident worker idles at {idle:.0f} MiB (under 100)", idle < 100


@contextmanager
def peak_of_workers():
    peak, is_done = {"capture": 0, "restore": 0}, threading.Event()

    def watch():
        while not is_done.wait(0.02):
            for process in cluster.path("/proc").glob("[0-9]*"):
                with suppress(OSError, TypeError):
                    name = (process / "comm").read_text().strip().partition("warmpod ")[2]
                    if name in peak:
                        found = re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())
                        peak[name] = max(peak[name], int(found[1]) / 1024)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        is_done.set()
        watcher.join()
    assert all(peak.values()), "a shim was never seen"


def four_restores(namespace, record):
    restore = restores(namespace, _template(MEBIBYTES // 4), url=TOUCH)
    variants = {
        "in-a-row": lambda: sum(restore() for _ in range(4)),
        "at-once": lambda: restore(count=4),
    }
    median = record(by_turns(variants))
    ratio = median["at-once"] / median["in-a-row"]
    yield f"four at once take {ratio:.2f} times as long as four in a row (at most 1)", ratio <= 1


def designs(namespace, record):
    start(namespace, _template(), "SnapshotCaptured")
    packs, stock = _packs(namespace), _stock(namespace, MEBIBYTES)
    variants = {
        name: lambda name=name: float(inside("designs.py", packs, name))
        for name in ("small", "collapse", "advise", "map")
    }
    record(by_turns(variants | {"lazy": lambda: stock("lazy")}))
    yield from ()
