import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cluster_of_two import MIB, capture, nodes
from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Floor
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile
from warmpod.snapshot.ondisk import Layout, Snapshot, SnapshotState
from warmpod.store import gc
from warmpod.store import local as stores
from warmpod.store.gc import Item, Limits, Why
from warmpod.store.local import Store

DAY = 86400


@pytest.fixture
def node(tmp_path):
    return nodes(tmp_path)[0]


def aged(settings, *days):
    """Snapshots of 1 MiB that were last restored that long ago."""
    made = [capture(settings, MIB, image=f"llm:{number}") for number in range(len(days))]
    for found, age in zip(made, days, strict=True):
        atomicfile.write(found.layout.last_restore, {})
        os.utime(found.layout.last_restore, (time.time() - age * DAY,) * 2)
    return made


def left(settings):
    return {found.id for found in Store(settings.store_dir).find()}


def test_quota_removes_the_set_aside_and_then_the_least_recently_used(node):
    used, idle, broken, newest = aged(node, 1, 5, 0, 2)
    stores.set_aside(broken.layout, "it died")

    gone = gc.collect(node.changed(store_max_size=int(2.5 * MIB)))

    assert [(r.snapshot.id, r.why) for r in gone] == [(broken.id, Why.QUOTA), (idle.id, Why.QUOTA)]
    assert left(node) == {used.id, newest.id}


def test_expiry_spares_what_is_pinned_or_used(node):
    expired, fresh, pinned, restored, being_read = aged(node, 31, 29, 99, 99, 99)
    Path(pinned.layout.pinned).touch()
    os.makedirs((folder := StateDir.of(node, "c" * 64)).path)
    folder.set(snapshot=restored.layout.path)

    with stores.reading(being_read.layout):
        gone = gc.collect(node)

    assert [removal.snapshot.id for removal in gone] == [expired.id]
    assert left(node) == {fresh.id, pinned.id, restored.id, being_read.id}


def test_room_is_made_only_if_that_is_enough(node):
    old, new = aged(node, 2, 1)
    limited = node.changed(store_max_size=3 * MIB)

    for settings, size in ((limited, 4 * MIB), (node.changed(store_min_free=Floor(1 << 60)), 1)):
        with pytest.raises(SnapshotError, match=r"store.max_size|must stay free"):
            gc.make_room(settings, size)
        assert left(node) == {old.id, new.id}

    gc.make_room(limited, MIB + 1000)
    assert left(node) == {new.id}


def test_pack_that_two_snapshots_share_counts_once(node):
    old, new = aged(node, 2, 1)
    os.unlink(new.layout.pack(1))
    os.link(old.layout.pack(1), new.layout.pack(1))

    assert gc.collect(node.changed(store_max_size=int(1.5 * MIB))) == []
    gone = gc.collect(node.changed(store_max_size=MIB // 2), dry_run=True)

    assert [removal.freed > MIB for removal in gone] == [False, True]
    assert left(node) == {old.id, new.id}


def test_pinned_snapshot_outlives_its_successor(node):
    Path((pinned := capture(node, 1)).layout.pinned).touch()

    assert left(node) | {capture(node, 1).id} == left(node) > {pinned.id}


def test_folders_of_workloads_that_are_long_gone_are_removed(node):
    Store(node.store_dir).remove(capture(node, 1))

    Store(node.store_dir).prune(time.time() - DAY)
    assert os.listdir(f"{node.store_dir}/snapshots") == ["prod"]
    Store(node.store_dir).prune(time.time() + DAY)
    assert os.listdir(f"{node.store_dir}/snapshots") == []


def test_lookup_among_many_workloads_reads_only_the_recent(node):
    made = [capture(node, 1, image=f"llm:{number}") for number in range(15)]

    assert Store(node.store_dir).recent("prod", "server") == made[:2:-1]


ITEMS = st.builds(
    Item,
    st.builds(
        Snapshot,
        st.builds(Layout, st.uuids().map(str)),
        st.just("n"),
        st.just("c"),
        st.just(SnapshotState.READY),
    ),
    st.floats(0, 10),
    st.sets(st.integers(1, 6)).map(lambda inodes: {inode: inode for inode in inodes}),
    st.booleans(),
)


@given(
    st.lists(ITEMS),
    st.builds(Limits, st.floats(0, 10), st.none() | st.integers(0, 20), st.integers(0, 20)),
)
def test_limits_are_met_unless_only_kept_snapshots_are_left(items, limits):
    removals, passed = gc.choose(items, limits)

    rest = [item for item in items if item.snapshot not in [r.snapshot for r in removals]]
    freed = gc.disk_use(items) - gc.disk_use(rest)
    is_met = freed >= limits.lacking and (limits.most is None or gc.disk_use(rest) <= limits.most)
    assert freed == sum(removal.freed for removal in removals)
    assert all(item in rest for item in items if item.is_kept)
    assert all(item.is_kept or (is_met and item.last_used >= limits.unused_since) for item in rest)
    assert is_met == (passed is None)


def test_container_that_has_exited_does_not_keep_its_snapshot(node):
    (expired,) = aged(node, 40)
    os.makedirs((folder := StateDir.of(node, "a" * 64)).path)

    folder.set(phase=Phase.RUNNING, snapshot=expired.layout.path)
    assert gc.collect(node) == []
    folder.set(phase=Phase.STOPPED)
    assert [removal.snapshot.id for removal in gc.collect(node)] == [expired.id]


def test_commands_pin_collect_verify_and_move_snapshots(node, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        f'state_dir = "{node.state_dir}"\nrun_dir = "{node.run_dir}"\nstore.min_free = 0\n'
        f'security.key_file = "{tmp_path}/new/key"'
    )

    def warmpod(*arguments, status=0):
        command = [sys.executable, "-m", "warmpod.cli", "--config", config, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    kept, expired = aged(node, 40, 40)
    warmpod("pin", kept.id[:6])
    assert [row["id"] for row in warmpod("gc", "--dry-run", "--json")] == [expired.id]
    assert "expired" in warmpod("gc")
    assert [(row["id"], row["pinned"]) for row in warmpod("ls", "--json")] == [(kept.id, True)]

    assert "Made a cluster key" in warmpod("export", kept.id, file := tmp_path / "out.tar")
    assert "--force" in warmpod("export", kept.id, file, status=1)
    new, old = warmpod("key", "new", "--json")
    assert "the one that seals" in warmpod("key", "retire", new["id"], status=1)

    Path(kept.layout.pack(1)).write_bytes(bytes(os.path.getsize(kept.layout.pack(1))))
    assert "memory/00000000000001 does not match" in warmpod("verify", status=1)
    assert warmpod("import", file, "--json")["state"] == "ready"
    assert warmpod("verify", "--json") == [{"id": kept.id, "ok": True, "problem": None}]

    warmpod("key", "retire", old["id"])
    assert "which this node lacks" in warmpod("import", file, status=1)
    assert "store.shared" in warmpod("push", kept.id, status=1)
