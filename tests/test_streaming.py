"""What a restore sees of a snapshot that is being fetched."""

import math
import os
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import tenacity

from tests.cluster_of_two import MIB, capture, content, nodes, ref_of, unwatched
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.snapshot import ondisk
from warmpod.snapshot.ondisk import Layout
from warmpod.store import incoming, local
from warmpod.transfer import pieces, pull, resumable
from warmpod.transfer.backends.folder import FolderStore
from warmpod.transfer.shared import SharedStore

SIZE = 20 * MIB


class Held(FolderStore):
    """A range in the middle of the pack waits for `go`."""

    def __init__(self, path):
        super().__init__(path)
        self.go = threading.Event()

    def open_range(self, blob, offset, size):
        if 0 < offset < 10 * MIB:
            assert self.go.wait(30)
        return super().open_range(blob, offset, size)


@pytest.fixture
def sent(tmp_path):
    (tmp_path / "share").mkdir()
    first, second = nodes(tmp_path, str(tmp_path / "share"))
    original = capture(first, SIZE)
    SharedStore(first).publish(original, unwatched)
    return second, original, SharedStore(second).find(ref_of(original))


@contextmanager
def arriving(settings, artifact, stall=30):
    source, places, is_usable = Held(settings.store.shared), [], threading.Event()

    def usable(*both):
        places.extend(both)
        is_usable.set()

    with ThreadPoolExecutor() as pool:
        fetch = pool.submit(pull.run, settings, source, artifact, unwatched, usable=usable)
        assert is_usable.wait(30)
        with incoming.reading(*places) as (layout, log):
            try:
                wait = incoming.pack_waiter(log, artifact.manifest, stall, math.inf)
                yield source, layout, wait, fetch
            finally:
                source.go.set()


def test_small_files_are_there_first_and_a_pack_once_it_is_waited_for(sent):
    settings, original, artifact = sent

    with arriving(settings, artifact) as (source, layout, wait, fetch):
        ondisk.verify_metadata(layout, artifact.manifest)
        source.go.set()
        wait(1)
        assert Path(layout.pack(1)).read_bytes() == Path(original.layout.pack(1)).read_bytes()

    assert content(fetch.result()) == content(original)


def test_wait_for_a_pack_ends_when_the_fetch_stalls(sent):
    with (
        arriving(sent[0], sent[2], stall=0.2) as (_, _, wait, _),
        pytest.raises(SnapshotError, match="has stalled") as caught,
    ):
        wait(1)

    assert caught.value.reason is Reason.FETCH_TOO_SLOW


def alter_late_piece(settings):
    (blob,) = Path(settings.store.shared).glob("blobs/*/*")
    with blob.open("r+b") as file:
        os.pwrite(file.fileno(), b"a lie", 12 * MIB)


def test_altered_piece_ends_the_wait_and_leaves_the_files_until_the_restore_is_over(sent):
    settings, _, artifact = sent

    with arriving(settings, artifact) as (source, layout, wait, fetch):
        alter_late_piece(settings)
        source.go.set()
        with pytest.raises(SnapshotError, match="blob 0 was altered"):
            wait(1)
        futures.wait([fetch], timeout=0.3)
        ondisk.verify_metadata(layout, artifact.manifest)

    assert fetch.exception().reason is Reason.SNAPSHOT_DAMAGED
    assert not os.path.exists(layout.path)


def failed(settings, artifact, failure):
    """Where a restore was told to look, by a fetch that then failed."""
    places = []

    class Failing(FolderStore):
        def open_range(self, blob, offset, size):
            if 0 < offset < 10 * MIB:
                assert is_usable.wait(30)
                raise failure
            return super().open_range(blob, offset, size)

    def usable(*both):
        places.extend(both)
        is_usable.set()

    is_usable = threading.Event()
    with pytest.raises(SnapshotError, match=failure.detail):
        pull.run(settings, Failing(settings.store.shared), artifact, unwatched, usable=usable)
    return places


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(resumable, "BACKOFF", tenacity.wait_none())


@pytest.mark.parametrize("reason", [Reason.SNAPSHOT_DAMAGED, Reason.STORE_UNAVAILABLE])
def test_restore_that_comes_after_a_failure_is_told_why_and_the_next_fetch_serves(
    sent, no_backoff, reason
):
    settings, original, artifact = sent
    places = failed(settings, artifact, SnapshotError(reason, "the cause"))

    with pytest.raises(SnapshotError, match="the cause") as caught, incoming.reading(*places):
        pass
    assert caught.value.reason is reason

    with arriving(settings, artifact) as (source, _, wait, fetch):
        source.go.set()
        wait(1)
    assert content(fetch.result()) == content(original)


def test_sweep_leaves_a_broken_fetch_that_a_restore_still_reads(sent, no_backoff):
    settings, _, artifact = sent
    _, staged = failed(settings, artifact, SnapshotError(Reason.STORE_UNAVAILABLE, "it broke"))

    with local.reading(Layout(staged)):
        resumable.sweep_folder(settings, resumable.INCOMING, age=0)
        ondisk.verify_metadata(Layout(staged), artifact.manifest)

    resumable.sweep_folder(settings, resumable.INCOMING, age=0)
    assert os.listdir(os.path.dirname(staged)) == []


def test_fetch_that_starts_over_waits_for_a_restore_of_the_broken_one(sent, no_backoff):
    settings, original, artifact = sent
    _, staged = failed(settings, artifact, SnapshotError(Reason.STORE_UNAVAILABLE, "it broke"))
    Path(staged + incoming.LOG).write_text("another upload\n")
    source = FolderStore(settings.store.shared)

    with ThreadPoolExecutor() as pool, local.reading(Layout(staged)):
        before = os.stat(Layout(staged).manifest)
        fetch = pool.submit(pull.run, settings, source, artifact, unwatched)
        futures.wait([fetch], timeout=0.5)
        assert os.stat(Layout(staged).manifest).st_mtime_ns == before.st_mtime_ns

    assert content(fetch.result()) == content(original)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_pieces_cover_each_stored_byte_once(sent, has_ranges):
    artifact = sent[2]
    every = pieces.of(artifact, has_ranges)

    ordered = list(pieces.in_order(artifact, every, lambda: ["memory/unknown"]))

    assert sorted(ordered, key=lambda piece: piece.start) == every
    assert [piece.start for piece in every[1:]] == [piece.end for piece in every[:-1]]
    assert sum(piece.stored for piece in every) == sum(blob.size for blob in artifact.blobs)
    assert len(every) == (3 if has_ranges else 1)
