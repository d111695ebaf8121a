import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.conftest import HOST
from warmpod.api.errors import SnapshotError, WarmpodError
from warmpod.api.events import Event
from warmpod.api.settings import Floor, Settings
from warmpod.cri_proxy.status import counters
from warmpod.installer import record
from warmpod.lifecycle import history
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile
from warmpod.shim.capturing import ctr
from warmpod.shim.fs import changes
from warmpod.snapshot import checksums, inputs, ondisk
from warmpod.snapshot.manifest import FORMAT
from warmpod.snapshot.ondisk import SnapshotState
from warmpod.store import backoff, outbox
from warmpod.store import local as stores

SAMPLES = Path(__file__).with_name("samples")


def verify(found):
    ondisk.verify_metadata(found.layout, found.manifest)
    ondisk.verify_pages(found.layout, found.manifest)


def test_snapshot_is_invisible_until_it_is_whole(store, node):
    with pytest.raises(OSError), store.staging() as staged:
        Path(staged.inputs).write_text("half")
        assert store.find() == []
        raise OSError

    assert store.find() == []
    assert os.listdir(f"{node.store_dir}/staging") == []


def test_sweep_removes_only_staging_folders_that_nobody_holds(store, node):
    with store.staging() as live:
        orphan = Path(node.store_dir, "staging/orphan")
        orphan.mkdir()

        store.sweep()

        assert os.path.isdir(live.path)
        assert not orphan.exists()


def test_new_snapshot_supersedes_only_one_that_fits_the_same_host(store, publish):
    publish()
    other_kernel = publish(host=replace(HOST, kernel="6.9.0"), created=2)
    other_workload = publish(workload="1" * 32, created=3)

    newest = publish(created=4)

    assert store.find() == [newest, other_workload, other_kernel]


@pytest.mark.parametrize(
    "name", ["checkpoint/pages-1.img", "checkpoint/files.img", "inputs.msgpack"]
)
@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
def test_damage_to_any_file_is_found(publish, name, damage):
    found = publish()
    verify(found)
    file = Path(found.layout.path, name)
    data = file.read_bytes()
    file.unlink()
    if damage != "remove":
        file.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flip" else b""))

    with pytest.raises(SnapshotError, match=name):
        verify(found)


def test_checksum_covers_every_chunk_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "CHUNK", 4)

    def checksum(data):
        (tmp_path / "file").write_bytes(data)
        with open(tmp_path / "file", "rb") as file:
            return checksums.of_file(file.fileno())

    assert (
        len({checksum(data) for data in (b"aaaabbbbc", b"bbbbaaaac", b"aaaabbbbd", b"aaaabbbb")})
        == 4
    )


def test_snapshot_from_a_newer_release_is_named_and_left_alone(store, publish):
    layout = publish().layout
    data = json.dumps({"format": FORMAT + 1, "key": "of another shape"}).encode()
    ondisk.write_manifest(layout, data)

    publish()

    assert {found.state for found in store.find()} == {SnapshotState.READY, SnapshotState.NEWER}
    assert "newer release" in store.get(os.path.basename(layout.path)).problem


def test_format_1_opens(tmp_path):
    shutil.copytree(SAMPLES / "store-1", tmp_path / "store")

    (found,) = stores.Store(str(tmp_path / "store")).find()

    verify(found)
    assert (found.state, found.manifest.format, found.manifest.key["container"]) == (
        SnapshotState.READY,
        1,
        "main",
    )
    assert list(map(changes.path_of, changes.listing(found.layout.rootfs_changes))) == [
        "made",
        "gone",
    ]
    assert inputs.load(found.layout.inputs)["/app"].inputs
    assert backoff.load(os.path.dirname(found.layout.path), found.manifest.host).count == 1


def test_history_totals_and_outbox_of_format_1_open():
    settings = Settings(run_dir=str(SAMPLES / "run-1"))

    assert history.read(settings, "prod/llm-0").entries[0].outcome.differences == ("env A",)
    assert counters.read_totals(settings).count(Event.RESTORED) == 3
    (unsent,) = outbox.entries(Settings(state_dir=str(SAMPLES / "state-1")))
    assert (unsent.id, str(unsent.pod)) == ("3f9a1c07be52", "prod/llm-0")


def test_install_record_of_format_1_opens(monkeypatch):
    monkeypatch.setattr(record, "PATH", str(SAMPLES / "install-1/installed.json"))

    assert record.load().files["/etc/containerd/config.toml"].original == b"version = 2\n"


def test_gpu_note_of_format_1_opens():
    note = atomicfile.read(str(SAMPLES / "ctr-1" / ctr.NOTE), ctr.Note)

    assert (note.gpu.gpus[0].device, note.gpu.pids) == ("/dev/nvidia3", (7, 8))


def test_plan_from_a_newer_release_is_named_as_such(node):
    os.makedirs((folder := StateDir.of(node, "c" * 64)).path)
    atomicfile.write(folder.plan, {"format": 3, "settings": "of another shape"})

    with pytest.raises(ValueError, match="newer release"):
        folder.read_plan()


def test_removal_waits_for_a_restore_that_is_reading(store, publish):
    found = publish()
    remover = threading.Thread(target=store.remove, args=(found,))

    with stores.reading(found.layout):
        remover.start()
        remover.join(0.2)
        verify(found)
    remover.join()

    assert store.find() == []


@pytest.mark.parametrize("name", ["..", "../prod", "prod/server", "*"])
def test_names_lead_nowhere_else(store, publish, name):
    publish()

    assert store.find(name) == []
    with pytest.raises(SnapshotError):
        store.workload_folder(name, "server", "0")
    with pytest.raises(WarmpodError):
        store.get(name)


def test_floor_of_free_space_is_kept(store):
    store.require_room(1, Floor())

    with pytest.raises(SnapshotError, match="must stay free"):
        store.require_room(1, Floor(size=1 << 60))


def test_captures_back_off_then_stop_until_the_host_changes(tmp_path):
    folder = str(tmp_path)

    def is_due(now, host=HOST):
        try:
            backoff.require_due(backoff.load(folder, host), now)
        except SnapshotError:
            return False
        return True

    for delay in backoff.DELAYS:
        backoff.record(folder, HOST, "why", 1000)
        assert (is_due(999 + delay), is_due(1000 + delay)) == (False, True)
    backoff.record(folder, HOST, "why", 1000)

    assert not is_due(1e12)
    assert is_due(1000, replace(HOST, criu="4.3"))
