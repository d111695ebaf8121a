import os
import time

import pytest

from warmpod.lifecycle.plan import Container, Pod
from warmpod.snapshot import checksums, inputs
from warmpod.snapshot.inputs import Input, Use, VolumeInputs
from warmpod.snapshot.volumes import Volume, VolumeKind
from warmpod.store import freshness

SIZE = 70 << 20


@pytest.fixture
def copy(tmp_path):
    """A large file that equals the source pod's and has another stamp, and the check of it."""
    (tmp_path / "models").mkdir()
    (weights := tmp_path / "models/weights").touch()
    os.truncate(weights, SIZE)
    with weights.open("rb") as file:
        known = Input(b"weights", Use.READ, (SIZE, 0, 0, 0), checksums.of_file(file.fileno()))
    inputs.save(saved := str(tmp_path / "inputs"), {"/models": VolumeInputs((known,))})
    volume = Volume("/models", str(weights.parent), VolumeKind.PERSISTENT)
    container = Container(id="", name="c", pod=Pod("", "", ""), volumes=(volume,))
    return weights, freshness.FreshnessCheck(saved, container, (), str(tmp_path / "checksums"))


def test_copy_is_hashed_once_and_never_in_this_process(copy, monkeypatch):
    monkeypatch.delattr(checksums, "of_chunk")
    assert freshness.first_change(copy[1]) is None

    monkeypatch.delattr(freshness.subprocess, "run")
    assert freshness.first_change(copy[1]) is None


def test_write_that_keeps_the_size_and_the_time_is_still_found(copy):
    weights, check = copy
    assert freshness.first_change(check) is None
    before = weights.stat()
    with weights.open("r+b") as file:
        file.write(b"x")
    os.utime(weights, ns=(time.time_ns(), before.st_mtime_ns))

    assert freshness.first_change(check) == "'/models/weights' has changed"


def test_torn_entry_is_worked_out_again(copy, tmp_path):
    assert freshness.first_change(copy[1]) is None
    (entry,) = (tmp_path / "checksums").iterdir()
    entry.write_bytes(bytes(32))

    assert freshness.first_change(copy[1]) is None
    assert entry.read_text().isalnum()
