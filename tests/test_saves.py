"""Who gets a save, and what a save leaves in a shared store."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.cluster_of_two import HOST, content, nodes, unwatched
from warmpod.api import annotations
from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.cri_proxy.planning import lineage
from warmpod.cri_proxy.planning.create_record import JOB_INDEX, CreateRecord
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.kube.api import ApiError
from warmpod.lifecycle import succession
from warmpod.lifecycle.plan import Pod
from warmpod.lifecycle.succession import LedgerEntry, Stage
from warmpod.snapshot.manifest import SAVE_FORMAT, Manifest, Save
from warmpod.store.local import ON_DEMAND, Store
from warmpod.transfer import ledger, saves
from warmpod.transfer.shared import SharedStore

SAMPLE = Path(__file__).with_name("samples") / "save-5"
LINEAGE = "a" * 32


def entry(stage=Stage.RUNNING, holder="old", **fields):
    return LedgerEntry(holder=holder, pod=holder, stage=stage, **{"notice": 15, **fields})


@pytest.mark.parametrize(
    ("latest", "waited", "waits", "save"),
    [
        (None, 0, False, ""),
        (entry(Stage.ENDED, save="final"), 0, False, "final"),
        (entry(Stage.ENDED), 0, False, ""),
        (entry(Stage.SAVING, until=101, save="periodic"), 900, True, ""),
        (entry(Stage.SAVING, until=99, save="periodic"), 0, False, "periodic"),
        (entry(), 14, True, ""),
        (entry(), 16, False, ""),
        (entry(time=90, until=150, save="periodic"), 74, True, ""),
        (entry(time=90, until=150, save="periodic"), 76, False, ""),
        (entry(time=30, until=90, save="periodic"), 0, False, "periodic"),
    ],
)
def test_next_pod_gets_no_save_of_a_holder_that_may_be_running(latest, waited, waits, save):
    assert succession.is_worth_waiting(latest, "new", 100, waited) is waits
    assert succession.inheritance(latest, "new", 100, has_run_here=False) == save


def test_crash_starts_afresh_and_a_reboot_goes_on_from_the_periodic_save():
    latest = entry(until=150, save="periodic")

    assert succession.inheritance(latest, "old", 100, has_run_here=True) == ""
    assert succession.inheritance(latest, "old", 100, has_run_here=False) == "periodic"


@pytest.fixture
def pair(tmp_path):
    (tmp_path / "share").mkdir()
    return nodes(tmp_path, str(tmp_path / "share"))


def test_one_of_the_nodes_that_race_for_a_save_gets_it(pair):
    stores, start = [SharedStore(pair[n % 2]) for n in range(8)], threading.Barrier(8)

    def claim(index, number):
        start.wait()
        return ledger.append(stores[index], LINEAGE, entry(holder=str(index), number=number))

    with ThreadPoolExecutor(8) as threads:
        for number in range(1, 11):
            won = list(threads.map(claim, range(8), [number] * 8))

            assert won.count(True) == 1
            assert ledger.latest(stores[0], LINEAGE).holder == str(won.index(True))


def test_late_claim_loses_though_the_entry_of_its_number_has_been_deleted(pair):
    store = SharedStore(pair[0])
    for _ in range(3):
        assert ledger.renew(store, LINEAGE, entry())

    assert not ledger.append(store, LINEAGE, entry(holder="late", number=2))
    assert ledger.latest(store, LINEAGE).holder == "old"


def test_only_a_later_pod_takes_a_place_and_its_holder_cannot_write_again(pair):
    store = SharedStore(pair[0])
    old, new = entry(pod_created=1), entry(holder="new", pod_created=2)
    assert ledger.renew(store, LINEAGE, old) and not ledger.renew(store, LINEAGE, new)

    assert ledger.renew(store, LINEAGE, new, takes_over=True)

    assert not ledger.renew(store, LINEAGE, replace(old, stage=Stage.ENDED, save="stale"))
    assert not ledger.renew(store, LINEAGE, old, takes_over=True)


def test_sweep_keeps_an_old_entry_for_as_long_as_its_save_is_kept(pair):
    shared = SharedStore(pair[0])
    ledger.append(shared, LINEAGE, entry(Stage.ENDED, number=1, save="final"))

    ledger.sweep(shared, 3600, ["final"])
    assert ledger.latest(shared, LINEAGE).save == "final"

    ledger.sweep(shared, 3600, ["other"])
    assert ledger.latest(shared, LINEAGE) is None


def saved(settings, packs, earlier=None):
    """`packs` has the content of each by its number, or None for one of the earlier save's."""
    key = {"namespace": "prod", "container": "server"}
    save = Save(LINEAGE, "", "", expires=4e9, restarted_at=0, is_shared=True)
    facts = {"donor": "llm-0", "image": "llm", "key": key, "portable_key": key, "host": HOST}
    times = {"created": time.time(), "cold_start_seconds": 0, "pause_seconds": 1}
    manifest = Manifest(format=SAVE_FORMAT, save=save, is_on_demand=True, **facts, **times)
    store = Store(settings.store_dir)
    with store.staging() as staged:
        for folder in (staged.images, staged.memory):
            os.mkdir(folder)
        Path(staged.images, "pstree.img").write_bytes(b"tree")
        Path(staged.inputs).write_bytes(b"\x80")
        Path(staged.memory_map).write_bytes(b"map")
        for number, data in packs.items():
            if data is None:
                os.link(earlier.layout.pack(number), staged.pack(number))
            else:
                Path(staged.pack(number)).write_bytes(data)
        found = store.publish(staged, replace(manifest, owner="uid-1"), ON_DEMAND)
    sent = saves.send(settings, "prod", staged.path, earlier.id if earlier else "", unwatched)
    ledger.renew(SharedStore(settings), LINEAGE, entry(save=found.id))
    return found, sent


def fetched(settings, save_id):
    shared = SharedStore(settings)
    return shared.fetch(shared.descriptor(save_id), unwatched)


def test_later_save_sends_its_new_packs_and_outlives_the_earlier_one(pair, tmp_path):
    kept, outdated, new = (os.urandom(100_000) for _ in range(3))
    first, _ = saved(pair[0], {1: kept, 2: outdated})
    second, sent = saved(pair[0], {1: None, 3: new}, first)

    saves.discard(pair[0], "prod", first.id)

    def stored():
        return sum(f.stat().st_size for f in (tmp_path / "share/blobs").rglob("*") if f.is_file())

    assert len(new) <= sent < 1.1 * len(new) and stored() < 2.1 * len(new)
    assert content(fetched(pair[1], second.id)) == content(second)
    saves.discard(pair[0], "prod", second.id)
    assert not stored()


def test_save_and_ledger_of_their_first_formats_open(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "old")
    node = nodes(tmp_path, str(tmp_path / "old/share"))[0]
    node = node.changed(security_key_file=str(tmp_path / "old/key"))
    os.chmod(tmp_path / "old/key", 0o600)

    found = fetched(node, ledger.latest(SharedStore(node), LINEAGE).save)

    assert (found.manifest.format, found.manifest.save.lineage) == (5, LINEAGE)
    assert Path(found.layout.pack(1)).read_bytes() == b"memory"


def lineage_of(name, kind="", owner="uid", index=None, settings=Settings()):  # noqa: B008
    owners = [{"controller": True, "kind": kind, "name": "a", "uid": owner}] if kind else []
    metadata = {"ownerReferences": owners, "creationTimestamp": "2026-01-01T00:00:00Z"}
    metadata["annotations"] = {} if index is None else {JOB_INDEX: index}
    pod = PodSpec({"metadata": metadata, "spec": {"containers": [{"name": "main"}]}})
    request = annotations.parse({"warmpod.io/resume": "auto"})
    return lineage.of(settings, CreateRecord(pod=Pod("prod", name, "u"), name="main"), request, pod)


@pytest.mark.parametrize(("probe", "is_refused"), [("liveness", True), ("readiness", False)])
def test_static_pod_is_refused_if_a_probe_can_stop_it(probe, is_refused):
    metadata = {"annotations": {"kubernetes.io/config.mirror": "u"}}
    container = {"name": "main", f"{probe}Probe": {"tcpSocket": {"port": 80}}}
    pod = PodSpec({"metadata": metadata, "spec": {"containers": [container]}})

    assert ("static pod" in lineage.obstacle(pod, "main", "")) == is_refused


def test_lineage_is_that_of_a_member_an_index_or_a_name_under_one_owner():
    assert lineage_of("a-x", "Job", index="0") == lineage_of("a-y", "Job", index="0")
    different = [
        *(lineage_of("a-0"), lineage_of("a-1"), lineage_of("a-0", "StatefulSet", "set")),
        *(lineage_of("a-x", "Job", index="0"), lineage_of("a-x", "Job", index="1")),
        lineage_of("a-x", "Job", "made again", index="0"),
    ]
    assert len({found.digest for found in different}) == len(different)


def test_what_could_give_one_save_to_two_pods_is_refused():
    def forbidden(_path):
        raise ApiError("forbidden", 403)

    job = lineage_of("a-x", "Job")
    lineage.require_serial(lambda _: {"spec": {"parallelism": 1}}, job)
    for get in (lambda _: {"spec": {"parallelism": 2}}, forbidden):
        with pytest.raises(SnapshotError, match="set completionMode: Indexed"):
            lineage.require_serial(get, job)
    with pytest.raises(SnapshotError, match="no pod of a DaemonSet"):
        lineage_of("a", "DaemonSet")
    with pytest.raises(SnapshotError, match="a registry cannot"):
        lineage_of("a", settings=Settings().changed(store_shared="oci://registry.example/a"))
