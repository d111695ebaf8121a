"""What a node makes of a shared store that it cannot trust."""

import base64
import fcntl
import json
import os
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.cluster_of_two import MIB, capture, content, nodes, ref_of, unwatched
from warmpod.api import address
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Floor
from warmpod.lifecycle import steps
from warmpod.lifecycle.steps import Step
from warmpod.snapshot.ondisk import SnapshotState
from warmpod.store.local import Store
from warmpod.transfer import artifact, crypto, pull, push, refs, resumable
from warmpod.transfer.shared import SharedStore


@pytest.fixture(params=[True, False], ids=["encrypted", "plain"])
def pair(request, tmp_path, monkeypatch):
    monkeypatch.setattr(artifact, "MIN_SPAN", 2 * MIB)
    (tmp_path / "share").mkdir()
    both = nodes(tmp_path, str(tmp_path / "share"))
    return [settings.changed(security_encrypt=request.param) for settings in both]


def published(settings, **fields):
    SharedStore(settings).publish(original := capture(settings, **fields), unwatched)
    return original


def failure_of(settings, original):
    with pytest.raises(SnapshotError) as caught:
        shared = SharedStore(settings)
        shared.fetch(shared.find(ref_of(original)), unwatched)
    assert Store(settings.store_dir).find() == []
    assert list(Path(settings.store_dir).glob("incoming/*")) == []
    return caught.value


def swap_segments(data):
    half = len(data) // 2
    return data[half:] + data[:half]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-1],
        lambda data: data + b"x",
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
        swap_segments,
        None,
    ],
    ids=["cut", "longer", "flipped", "reordered", "missing"],
)
def test_changed_blob_is_refused_and_named(pair, change):
    original = published(pair[0])
    (blob,) = Path(pair[0].store.shared).glob("blobs/*/1")
    data = blob.read_bytes()
    blob.unlink()
    if change:
        blob.write_bytes(change(data))

    failure = failure_of(pair[1], original)

    assert failure.reason is Reason.SNAPSHOT_DAMAGED
    assert f"snapshot {original.id} is damaged: blob 1" in failure.detail


def test_descriptor_that_a_writer_of_the_store_has_made_is_refused(pair):
    original, stranger = published(pair[0]), crypto.new()
    descriptor = Path(pair[0].store.shared, f"records/snapshot-{original.id}")
    forged = replace(SharedStore(pair[0]).descriptor(original.id).descriptor, data_key=b"")
    envelope = json.loads(artifact.Artifact(forged, original.manifest, 0).protected(stranger))

    for claimed, words in (
        (stranger, "this node lacks"),
        (SharedStore(pair[0]).keys[0], "altered"),
    ):
        descriptor.write_text(json.dumps(envelope | {"key": claimed.id}))
        failure = failure_of(pair[1], original)
        assert (failure.reason, words in failure.detail) == (Reason.SNAPSHOT_UNTRUSTED, True)


@pytest.mark.parametrize("kind", ["snapshot", "latest"])
def test_one_record_cannot_stand_in_for_another(pair, kind):
    original = published(pair[0], size=1)
    (ours,) = Path(pair[0].store.shared).glob(f"records/{kind}-*")
    published(pair[0], size=1, namespace="other")
    (theirs,) = set(ours.parent.glob(f"{kind}-*")) - {ours}

    ours.write_bytes(theirs.read_bytes())

    assert failure_of(pair[1], original).reason is Reason.SNAPSHOT_UNTRUSTED


def test_each_owner_host_and_namespace_has_its_own_records(pair):
    original = published(pair[0], size=1)
    tuned = published(pair[0], size=1, is_on_demand=True, name="tuned")
    shared, manifest = SharedStore(pair[1]), original.manifest

    assert shared.find(ref_of(original)).descriptor.id == original.id
    assert shared.find(refs.latest(manifest.portable_key, "uid-2", manifest.host)) is None
    other_host = replace(manifest.host, kernel="7")
    assert shared.find(refs.latest(manifest.portable_key, "uid-1", other_host)) is None
    assert (shared.resolve("Tuned", "prod").descriptor.id, shared.resolve("tuned", "dev")) == (
        tuned.id,
        None,
    )


@pytest.mark.parametrize("is_same", [False, True], ids=["newer", "same"])
def test_publish_keeps_the_blobs_that_another_node_is_reading(pair, monkeypatch, is_same):
    original, reader = published(pair[0]), SharedStore(pair[1])
    found, expected = reader.find(ref_of(original)), content(original)
    # This is what a publisher leaves if it ends before it has removed its own marker.
    reader.write(f"upload-1-{original.id}-{found.descriptor.upload}", None)

    new = SharedStore(pair[0]).publish(original if is_same else capture(pair[0]), unwatched)

    assert reader.ids() == [new.descriptor.id]
    assert content(pull.run(pair[1], reader.remote, found, unwatched)) == expected

    tomorrow = time.time() + push.ABANDONED_AFTER + 60
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert reader.sweep() == [original.id]
    assert os.listdir(f"{pair[0].store.shared}/blobs") == [new.descriptor.upload]
    assert reader.remote.names("upload-") == []


def test_sweep_removes_only_old_transfers_that_nobody_holds(node, store):
    incoming, outgoing = (Path(store.own_folder(name)) for name in ("incoming", "outgoing"))
    for name in ("old", "held", "new"):
        (incoming / name).mkdir()
        for log in (incoming / f"{name}.log", outgoing / name):
            log.touch()
            if name != "new":
                os.utime(log, (1, 1))

    with open(incoming / "held.log") as first, open(outgoing / "held") as second:
        for file in (first, second):
            fcntl.flock(file, fcntl.LOCK_EX)
        resumable.sweep(node)

    assert sorted(os.listdir(incoming)) == ["held", "held.log", "new", "new.log"]
    assert sorted(os.listdir(outgoing)) == ["held", "new"]


def test_each_step_is_announced_before_its_result_is_visible(pair, monkeypatch):
    original, reader, seen = capture(pair[0]), SharedStore(pair[1]), []

    def listener(step, _seconds):
        is_published = reader.find(ref_of(original)) is not None
        seen.append((step, is_published, bool(Store(pair[1].store_dir).find())))

    monkeypatch.setattr(steps, "listeners", [listener])
    reader.fetch(SharedStore(pair[0]).publish(original, unwatched), unwatched)

    assert seen[:5] == [
        *[(Step.PUSH_BLOB, False, False)] * 3,
        (Step.PUSH_REF, False, False),
        (Step.PULL_BLOB, True, False),
    ]
    # The manifest waits only for the small files, so a pack's download can begin after it.
    assert Counter(seen[5:]) == {
        (Step.PULL_BLOB, True, False): 2,
        (Step.PULL_MANIFEST, True, False): 1,
    }


def test_snapshot_that_is_removed_during_a_fetch_is_not_called_damaged(pair):
    original, reader = published(pair[0]), SharedStore(pair[1])
    found = reader.find(ref_of(original))

    SharedStore(pair[0]).remove(original.id)

    with pytest.raises(SnapshotError, match="was removed from") as caught:
        reader.fetch(found, unwatched)
    assert caught.value.reason is Reason.NO_SNAPSHOT


@pytest.mark.parametrize("place", ["records", "blobs"])
def test_link_in_the_share_is_not_followed(pair, tmp_path, place):
    (tmp_path / "outside").mkdir()
    Path(pair[0].store.shared, place).symlink_to(tmp_path / "outside")

    with pytest.raises(SnapshotError, match=r"symbolic link|Not a directory"):
        published(pair[0], size=1)

    assert os.listdir(tmp_path / "outside") == []


def test_damaged_snapshot_does_not_leave_the_node(pair):
    original = capture(pair[0], size=10)
    Path(original.layout.pack(1)).write_bytes(bytes(os.path.getsize(original.layout.pack(1))))

    with pytest.raises(SnapshotError, match="does not match its checksum"):
        SharedStore(pair[0]).publish(original, unwatched)

    assert SharedStore(pair[1]).remote.names("") == []
    assert Store(pair[0].store_dir).get(original.id).state is SnapshotState.SET_ASIDE


@pytest.mark.parametrize(
    "limit", [{"store_min_free": Floor(size=1 << 60)}, {"store_max_size": MIB}]
)
def test_fetch_that_would_not_fit_does_not_begin(pair, limit):
    original = published(pair[0])

    assert failure_of(pair[1].changed(**limit), original).reason is Reason.DISK_FULL


def test_key_file_is_read_as_editors_save_it_and_refused_with_the_fix(tmp_path):
    file, line = tmp_path / "key", base64.b64encode(bytes(range(32))).decode()
    file.touch(0o600)
    file.write_bytes(f"\ufeff# ours\r\n\r\n  {line}  # old\r\n".encode())
    assert [key.secret for key in crypto.load(str(file))] == [bytes(range(32))]

    file.write_text(f"{line}\npassword\n")
    with pytest.raises(SnapshotError, match="line 2 is not 32 bytes") as caught:
        crypto.load(str(file))
    assert "password" not in str(caught.value)
    file.chmod(0o640)
    with pytest.raises(SnapshotError, match="chmod 600"):
        crypto.load(str(file))


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (" /mnt/share/ ", "/mnt/share"),
        ("file:///mnt/share", "/mnt/share"),
        ("S3://bucket/a/b/", "s3://bucket/a/b"),
        ("s3://bucket", "s3://bucket"),
        ("oci://Registry.Example:5000/team/snaps", "oci://registry.example:5000/team/snaps"),
    ],
)
def test_store_is_named_as_people_write_it(text, meant):
    assert str(address.store(text)) == meant


@pytest.mark.parametrize(
    "text", ["llm/v1", "a.b/../c", "a.b/c?x=1", "user@a.b/c", "a.b/C", "a.b/c:", "a.b/c@sha256:1"]
)
def test_image_reference_leads_only_to_a_repository(text):
    with pytest.raises(ValueError):
        address.image(text)


@given(st.from_regex(r"(oci://|s3://|/)?[a-z.:/@\[\]0-9 -]{0,20}", fullmatch=True))
def test_name_that_is_taken_means_the_same_when_written_back(text):
    for parse in (address.store, address.image):
        try:
            found = parse(text)
        except ValueError:
            continue
        assert parse(str(found)) == found


@pytest.mark.parametrize("gibibytes", [1, 32, 140, 1900])
def test_snapshot_has_no_more_layers_than_ecr_takes(node, gibibytes):
    size, manifest = gibibytes << 30, capture(node, 1).manifest

    blobs = artifact.Artifact(artifact.new_descriptor("a", b"", True, size), manifest, size).blobs

    assert len(blobs) <= 500 and max(blob.size for blob in blobs) < 5e9
