"""Exports: what they hold, and what `warmpod import` makes of ones that it did not write."""

import gzip
import io
import json
import os
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.cluster_of_two import SECRET, capture, content, nodes, ref_of, unwatched
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.snapshot.manifest import FORMAT
from warmpod.store.local import Store, verify
from warmpod.transfer import artifact, crypto, export, pull
from warmpod.transfer.shared import SharedStore

SAMPLES = Path(__file__).with_name("samples")


class Exported:
    def __init__(self, top, encrypt=False):
        self.top, self.file = top, top / "export.tar"
        self.first, self.second = nodes(top)
        self.original, self.keys = (
            capture(self.first, size=300),
            crypto.load(self.first.security.key_file),
        )
        self.artifact = export.write(
            self.original, str(self.file), self.keys[0], encrypt, unwatched
        )
        self.data = self.file.read_bytes()

    def imported(self, data=None, keys=None):
        self.file.write_bytes(self.data if data is None else data)
        shutil.rmtree(self.second.state_dir, ignore_errors=True)
        with export.opened(str(self.file)) as archive:
            found = archive.artifact(self.keys if keys is None else keys)
            return pull.run(self.second, archive, found, unwatched, manual=True)

    def failure(self, data, keys=None):
        with pytest.raises(SnapshotError) as caught:
            self.imported(data, keys)
        assert sorted(os.listdir(self.top)) in (
            ["a", "cluster.key", "export.tar"],
            ["a", "b", "cluster.key", "export.tar"],
        )
        assert [path for path in Path(self.second.state_dir).rglob("*") if path.is_file()] == []
        return caught.value

    def repacked(self, *extra, descriptor=None):
        out = io.BytesIO()
        with (
            tarfile.open(fileobj=io.BytesIO(self.data)) as old,
            tarfile.open(fileobj=out, mode="w") as new,
        ):
            for entry in extra:
                new.addfile(entry)
            for entry in old:
                data = old.extractfile(entry).read() if entry.isreg() else b""
                data = descriptor if descriptor and entry.name.endswith("label.json") else data
                entry.size = len(data)
                new.addfile(entry, io.BytesIO(data))
        return out.getvalue()

    def with_manifest(self, manifest, **fields):
        """Sealed with a key of the forger's own, which root's import does not need."""
        descriptor = replace(
            self.artifact.descriptor, manifest=json.dumps(manifest).encode(), **fields
        )
        return self.repacked(
            descriptor=replace(self.artifact, descriptor=descriptor).protected(crypto.new())
        )

    @property
    def manifest(self):
        return msgspec.json.decode(self.artifact.descriptor.manifest)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def encrypted(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("encrypted"), encrypt=True)


def entry(name, kind=tarfile.REGTYPE, **fields):
    made = tarfile.TarInfo(name)
    made.type = kind
    for field, value in fields.items():
        setattr(made, field, value)
    return made


def test_encrypted_export_opens_only_with_the_key(encrypted):
    assert SECRET not in encrypted.data
    assert encrypted.file.stat().st_mode & 0o077 == 0
    assert content(encrypted.imported()) == content(encrypted.original)
    assert encrypted.failure(None, [crypto.new()]).reason is Reason.SNAPSHOT_UNTRUSTED


def test_root_may_import_a_plain_export_without_the_key(plain):
    assert content(plain.imported(keys=[])) == content(plain.original)
    assert content(plain.imported(plain.repacked())) == content(plain.original)


@pytest.mark.parametrize(
    "stranger",
    [
        entry("../outside"),
        entry("warmpod/../../outside"),
        entry("/outside"),
        entry("link", tarfile.SYMTYPE, linkname="../.."),
        entry("link", tarfile.LNKTYPE, linkname="../cluster.key"),
        entry("disk", tarfile.BLKTYPE, devmajor=8),
        entry("null", tarfile.CHRTYPE),
        entry("pipe", tarfile.FIFOTYPE),
        entry("config.dump"),
    ],
    ids=lambda stranger: f"{stranger.name}-{stranger.type.decode()}",
)
def test_entry_that_could_lead_elsewhere_is_refused_by_name(plain, stranger):
    assert f"'{stranger.name}'" in plain.failure(plain.repacked(stranger)).detail


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_absurd_size_in_a_header_is_refused(plain, kind):
    header = entry("huge", kind, size=1 << 50).tobuf(tarfile.GNU_FORMAT)

    assert plain.failure(header + plain.data).reason is Reason.SNAPSHOT_DAMAGED


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("../outside", 0),
        ("/outside", 0),
        ("memory/../../outside", 0),
        ("pinned", 0),
        ("checkpoint", 0),
        ("huge", 1 << 60),
        ("negative", -1),
    ],
)
def test_manifest_that_could_lead_elsewhere_is_refused(plain, name, size):
    files = plain.manifest["files"] | {name: {"size": size, "checksum": ""}}

    failure = plain.failure(plain.with_manifest(plain.manifest | {"files": files}))

    assert failure.reason is Reason.SNAPSHOT_DAMAGED


def test_names_of_the_snapshot_lead_nowhere_else(plain):
    key = plain.manifest["key"] | {"namespace": "../.."}

    assert (
        "not a Kubernetes name"
        in plain.failure(plain.with_manifest(plain.manifest | {"key": key})).detail
    )
    assert (
        plain.failure(plain.with_manifest(plain.manifest, id="../../../etc")).reason
        is Reason.SNAPSHOT_DAMAGED
    )


def test_export_from_a_newer_release_is_named_as_such(plain):
    for data in (
        plain.with_manifest({"format": FORMAT + 1}),
        plain.repacked(descriptor=b'{"format": 2}'),
    ):
        assert "newer release" in plain.failure(data).detail


@given(st.data())
@settings(max_examples=300)
def test_fuzzed_archive_is_refused_or_gives_the_same_snapshot(plain, encrypted, data):
    original = data.draw(st.sampled_from([plain, encrypted]))
    changed, used = bytearray(original.data), len(original.data.rstrip(b"\0"))
    for place, byte in data.draw(
        st.lists(st.tuples(st.integers(0, used), st.integers(0, 255)), max_size=4)
    ):
        changed[place] = byte
        # With its checksum mended, a changed header gets past tarfile.
        start = place - place % 512
        if changed[start + 257 : start + 262] == b"ustar":
            checksum = tarfile.calc_chksums(bytes(changed[start : start + 512]))[0]
            changed[start + 148 : start + 156] = b"%06o\0 " % checksum

    with suppress(SnapshotError):
        found = original.imported(bytes(changed[: data.draw(st.none() | st.integers(0, used))]))
        assert content(found) == content(original.original)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.data())
@settings(max_examples=300)
def test_fuzzed_manifest_is_refused_or_stays_in_its_folder(plain, data):
    manifest = place = plain.manifest
    while (
        isinstance(inner := place[name := data.draw(st.sampled_from(sorted(place)))], dict)
        and inner
    ):
        place = inner
    place[data.draw(st.just(name) | st.text())] = data.draw(VALUES | st.just(place.pop(name)))

    with suppress(SnapshotError):
        found = plain.imported(plain.with_manifest(manifest))
        assert Store(plain.second.store_dir).find() == [found]
    assert sorted(set(os.listdir(plain.top)) - {"b"}) == ["a", "cluster.key", "export.tar"]


@given(st.binary(max_size=200) | VALUES.map(lambda value: json.dumps(value).encode()))
def test_any_bytes_in_a_descriptor_are_refused(plain, data):
    for descriptor in (data, crypto.protect(plain.keys[0], "label", data, encrypt=False)):
        with pytest.raises(SnapshotError):
            artifact.decode(plain.keys, descriptor, "it", manual=True)


@pytest.mark.parametrize("name", ["store-1", "store-2", "store-3", "store-4"])
def test_snapshot_of_each_format_is_exported_and_imported(tmp_path, name):
    first, second = nodes(tmp_path)
    shutil.copytree(SAMPLES / name, first.store_dir)
    (old,), keys = Store(first.store_dir).find(), crypto.load(first.security.key_file)

    export.write(old, str(tmp_path / "file"), keys[0], True, unwatched)
    with export.opened(str(tmp_path / "file")) as archive:
        copy = pull.run(second, archive, archive.artifact(keys), unwatched)

    assert (content(copy), copy.manifest.format) == (content(old), int(name[-1]))


def test_export_and_shared_store_of_format_1_open(tmp_path):
    shutil.copytree(SAMPLES / "travel-1", tmp_path / "old")
    (tmp_path / "old/key").chmod(0o600)
    places = {"store_shared": f"{tmp_path}/old/share", "security_key_file": f"{tmp_path}/old/key"}
    first, second = (settings.changed(**places) for settings in nodes(tmp_path))
    shared, (sample,) = SharedStore(first), Store(str(SAMPLES / "store-3")).find()

    with export.opened(f"{tmp_path}/old/export.tar") as archive:
        imported = pull.run(first, archive, archive.artifact(shared.keys), unwatched)
    fetched = pull.run(second, shared.remote, shared.find(ref_of(sample)), unwatched)

    verify(fetched)
    assert content(imported) == content(fetched) == content(sample)


def tar_of(*names):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name in names:
            tar.addfile(entry(name))
    return out.getvalue()


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (tar_of("checkpoint/pstree.img", "config.dump", "warmpod.json"), "a checkpoint from the"),
        (tar_of("config.dump", "spec.dump", "checkpoint/a.img"), "a checkpoint from the kubelet"),
        (tar_of("blobs/sha256/ab", "oci-layout"), "a container image"),
        (tar_of("a/b/c"), "some other tar file"),
        (gzip.compress(tar_of("a")), "compressed with gzip"),
        (b"kind: Pod\n", "not a tar file"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_that_is_no_export_is_called_what_it_is(plain, data, kind):
    message = str(plain.failure(data))

    assert f"is {kind}" in message and "damaged" not in message
