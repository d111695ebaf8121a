"""Archives of changed files come back exactly, and no link leads them out of their folder."""

import os
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Floor
from warmpod.linux import trees
from warmpod.linux.syscalls import closing
from warmpod.shim.fs import changes
from warmpod.snapshot import inputs
from warmpod.snapshot.inputs import Input, Use, VolumeInputs
from warmpod.snapshot.volumes import Volume, VolumeKind

names = st.sampled_from(["a", "b", ".wh.a", "é \n", "\udcff", "x" * 200])
leaves = st.binary(max_size=50) | st.sampled_from(["/etc", "../outside", "a"])
folders = st.dictionaries(
    names, st.recursive(leaves, lambda inner: st.dictionaries(names, inner), max_leaves=6)
)


def make(path, tree):
    """A dict is a folder, bytes are a file, and text is a link."""
    if isinstance(tree, dict):
        path.mkdir()
        for name, inner in tree.items():
            make(path / name, inner)
    elif isinstance(tree, bytes):
        path.write_bytes(tree)
    else:
        path.symlink_to(tree)


def read(path):
    if path.is_symlink():
        return os.readlink(path)
    return {p.name: read(p) for p in path.iterdir()} if path.is_dir() else path.read_bytes()


def opened(path):
    return closing(os.open(path, os.O_PATH))


def carry(top, paths):
    archive = str(top / "changes.tar")
    with opened(top / "donor") as root, changes.writing(archive, root, "/", Floor()) as writer:
        for path in paths:
            writer.add_tree(path)
    with opened(top / "replica") as root:
        changes.apply(archive, changes.listing(archive), root)


@given(before=folders, after=folders)
def test_any_tree_becomes_any_other_and_nothing_outside_changes(before, after):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        for folder, tree in (("replica", before), ("donor", after), ("outside", {"a": b"kept"})):
            make(top / folder, tree)

        carry(top, {*before, *after})

        assert read(top / "replica") == after
        assert read(top / "outside") == {"a": b"kept"}


def test_hard_links_modes_and_holes_survive(tmp_path):
    make(tmp_path / "donor", {})
    make(tmp_path / "replica", {})
    with open(tmp_path / "donor/a", "wb") as file:
        file.seek(1 << 20)
        file.write(b"data")
        file.truncate(1 << 30)
    (tmp_path / "donor/a").chmod(0o640)
    os.link(tmp_path / "donor/a", tmp_path / "donor/b")

    carry(tmp_path, ["a", "b"])

    found = (tmp_path / "replica/b").stat()
    assert (found.st_size, found.st_nlink, stat.S_IMODE(found.st_mode)) == (1 << 30, 2, 0o640)
    assert (tmp_path / "changes.tar").stat().st_size < 1 << 20
    with open(tmp_path / "replica/a", "rb") as file:
        assert os.pread(file.fileno(), 6, (1 << 20) - 1) == b"\0data\0"


def test_path_through_a_planted_link_is_refused(tmp_path):
    make(tmp_path / "outside", {"a": b"kept"})
    make(tmp_path / "donor", {"folder": {"a": b"new"}})
    make(tmp_path / "replica", {"folder": "../outside"})

    with pytest.raises(OSError, match="symbolic links"):
        carry(tmp_path, ["folder/a"])
    with opened(tmp_path / "replica") as root:
        assert [path for path, _ in trees.walk(root, ".", 10)] == ["folder"]
        with pytest.raises(OSError, match="symbolic links"):
            inputs.checksum(root, "folder/a", Use.READ)
    assert read(tmp_path / "outside") == {"a": b"kept"}


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "MAX_ENTRIES", 2)
    make(tmp_path / "donor", dict.fromkeys("abc", b""))

    with pytest.raises(SnapshotError, match="more than 2 files"):
        carry(tmp_path, "abc")


def test_pipe_in_place_of_a_model_file_is_a_change_and_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "weights")
    saved = {"/model": VolumeInputs((Input(b"weights", Use.READ, (0, 1, 2, 3), "sum"),))}

    change = inputs.first_change(
        saved, [Volume("/model", str(tmp_path), VolumeKind.PERSISTENT)], ()
    )

    assert change == "'/model/weights' is missing"
