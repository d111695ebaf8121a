"""Memory that the loader brings back behaves as memory that CRIU brings back."""

import os
from pathlib import Path

import msgspec
import pytest

from integration import cluster, expect
from integration.cluster import template
from integration.gpus import on_gpus
from warmpod.linux import page_cache
from warmpod.snapshot import memory_map, ondisk
from warmpod.snapshot.manifest import Manifest

MIB = 1 << 20
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def newest(namespace):
    """What `inspect` says of it, and its layout as the host can reach it."""
    found = cluster.warmpod_json("inspect", namespace.snapshots()[0]["id"])
    return found, ondisk.Layout(str(cluster.path(found["path"])))


def observed(pod):
    seen = {"charged": pod.get("/charged"), "mappings": pod.get("/mappings")}
    seen |= {route: pod.get(f"/{route}") for route in ("digests", "fork", "grow", "drop")}
    return seen | {"charged at the end": pod.get("/charged")}


def test_every_kind_of_memory_behaves_as_after_a_stock_restore(namespace):
    def restored(version):
        pod = template("memory", annotations={**cluster.AUTO, "warmpod.io/version": version})
        donor, replica = expect.cloned(namespace, pod)
        return observed(donor), observed(replica), newest(namespace)[0]["memory"]

    with cluster.configured("warmpod", memory={"loader": False}):
        _, stock, unpacked = restored("stock")
    donor, ours, packed = restored("ours")

    assert unpacked["loaded"] == 0
    assert packed["loaded"] - packed["shared"] > 70 * MIB
    assert packed["shared"] >= 4 * 24 * MIB and packed["zero"] >= 22 * MIB
    for route in ("digests", "fork", "grow", "drop"):
        assert ours[route] == donor[route]
    assert ours["fork"] == ["mapped memfd", "shared"]
    for name, (flags, is_whole, _) in stock["mappings"].items():
        assert ours["mappings"][name][:2] == [flags, is_whole], name
    if HUGE_PAGES.exists() and "[never]" not in HUGE_PAGES.read_text():
        assert ours["mappings"]["dense"][2] > 0
    assert ours["mappings"]["no huge pages"][2] == 0
    for moment in ("charged", "charged at the end"):
        assert 12 * MIB < stock[moment][0] - ours[moment][0] < packed["zero"] + 8 * MIB
        assert donor[moment][1] <= ours[moment][1] == pytest.approx(stock[moment][1], abs=MIB)


@pytest.mark.slow
def test_compressed_snapshot_is_restored_from_the_disk(namespace):
    with cluster.configured("warmpod", memory={"compress": "always", "read_ahead": False}):
        donor = expect.captured(namespace.start(template("memory")))
        found, layout = newest(namespace)
        cluster.evict(layout.memory)

        replica = expect.restored(namespace.start(template("memory")))

    assert found["memory"]["compressed"] > 5 * MIB
    assert replica.get("/digests") == donor.get("/digests")
    assert not any(map(is_cached, Path(layout.memory).iterdir())), "the reads were not direct"


def is_cached(pack):
    with pack.open("rb") as file:
        return page_cache.cached_share(file.fileno()) > 0.5


@pytest.mark.slow
def test_snapshot_is_read_ahead_while_an_init_container_runs(namespace):
    pod = template("bulk", "100")
    expect.captured(namespace.start(pod))
    packs = list(Path((layout := newest(namespace)[1]).memory).iterdir())
    cluster.evict(layout.memory)
    assert not any(map(is_cached, packs))
    waiting = {**pod["spec"]["containers"][0], "name": "init", "command": ["sleep", "1d"]}
    del waiting["readinessProbe"]

    namespace.start({**pod, "spec": {**pod["spec"], "initContainers": [waiting]}})

    cluster.wait_for(lambda: all(map(is_cached, packs)), "the packs to be read")


@pytest.mark.slow
def test_equal_weights_are_stored_once_in_a_namespace_and_outlive_the_lender(namespace):
    other = cluster.Namespace()
    expect.captured(namespace.start(template("memory", env={"MODE": "one"})))
    lender = newest(namespace)[0]
    second = template("memory", env={"MODE": "two"})
    donor = expect.captured(namespace.start(second))
    expect.captured(other.start(second))
    (borrower, layout), (stranger, strangers_layout) = newest(namespace), newest(other)

    def linked(layout):
        packs = (pack.stat() for pack in Path(layout.memory).iterdir())
        return sum(pack.st_size for pack in packs if pack.st_nlink > 1)

    assert linked(layout) > 20 * MIB and linked(strangers_layout) == 0
    assert borrower["memory"]["reused"] > stranger["memory"]["reused"] + 20 * MIB
    other.delete()
    cluster.run("warmpod", "rm", lender["id"])
    assert expect.restored(namespace.start(second)).get("/digests") == donor.get("/digests")


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True], ids=["private", "shared"])
def test_flipped_bit_in_a_pack_gives_a_cold_start_and_is_not_lent_on(namespace, is_shared):
    donor = expect.captured(namespace.start(template("memory")))
    layout = newest(namespace)[1]
    batches = [b for b in memory_map.batches(layout.memory_map) if bool(b.shared) == is_shared]
    for step in (step for batch in batches for step in batch.steps):
        with open(layout.pack(step.pack), "r+b") as file:
            byte = os.pread(file.fileno(), 1, step.offset)[0]
            os.pwrite(file.fileno(), bytes([byte | 1]), step.offset)

    cold = expect.fell_back(namespace.start(template("memory")), "SnapshotDamaged", "memory/")

    assert cold.get("/birth") != donor.get("/birth")
    donor, replica = expect.cloned(namespace, template("memory"))
    assert replica.get("/digests") == donor.get("/digests")


@pytest.mark.slow
def test_workload_that_the_loader_fails_on_is_left_to_criu(namespace):
    expect.captured(namespace.start(template("plain")))
    layout = newest(namespace)[1]
    batches = list(memory_map.batches(layout.memory_map))
    step = batches[0].steps[0]
    step.ranges = [(4096, step.size)]
    with open(layout.memory_map, "wb") as file:
        for batch in batches:
            memory_map.write_batch(file, batch)
    ondisk.seal(layout, msgspec.json.decode(Path(layout.manifest).read_bytes(), type=Manifest))

    expect.fell_back(namespace.start(template("plain")), "LoadFailed", "Bad address")

    expect.cloned(namespace, template("plain"))
    assert newest(namespace)[0]["memory"]["loaded"] == 0


@pytest.mark.slow
def test_event_and_inspect_show_where_the_time_went(namespace, driver_faults):
    (driver_faults / "copy-milliseconds").write_text("300")

    donor, replica = expect.cloned(namespace, on_gpus(processes=2))

    phases = newest(namespace)[0]["phases"]
    assert phases["last_restore"]["gpu"] + phases["last_restore"]["memory"] >= 0.3
    assert min(phases["capture"][name] for name in ("pause", "resume")) >= 0.3
    assert (
        f"gpu {phases['last_restore']['gpu']:.2f} s" in replica.event("SnapshotRestored")["message"]
    )
    assert " dump " in donor.event("SnapshotCaptured")["message"]
    assert (
        "Last restore" in cluster.run("warmpod", "inspect", namespace.snapshots()[0]["id"]).stdout
    )
