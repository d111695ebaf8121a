"""One suite for every kind of shared store, against real servers on loopback."""

import json
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_none

from integration import link, servers
from tests.cluster_of_two import MIB, SECRET, capture, content, nodes, ref_of, unwatched
from warmpod.api import address
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.store.local import Store
from warmpod.transfer import artifact, crypto, images, pull, push, refs, resumable, selftest
from warmpod.transfer.backends import connect, interface, mirrors
from warmpod.transfer.backends.interface import Blob
from warmpod.transfer.lease import Lease, LeaseHolder
from warmpod.transfer.shared import SharedStore

KINDS = ["folder", "s3", "registry"]


@pytest.fixture(scope="module")
def node():
    """These need none."""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with servers.registry(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture(autouse=True)
def small_blobs_and_own_credentials(monkeypatch, tmp_path):
    monkeypatch.setattr(artifact, "MIN_SPAN", 2 * MIB)
    monkeypatch.setattr(resumable, "BACKOFF", wait_none())
    for name, value in (servers.AWS | {"DOCKER_CONFIG": tmp_path, "HOME": tmp_path}).items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture(params=KINDS)
def pair(request, tmp_path, monkeypatch):
    """The settings of two nodes that share an empty store."""
    name = os.urandom(4).hex()
    if request.param == "folder":
        (tmp_path / "share").mkdir()
        return nodes(tmp_path, str(tmp_path / "share"))
    host = request.getfixturevalue(request.param).address
    if request.param == "s3":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}")
        return nodes(tmp_path, f"s3://{servers.BUCKET}/{name}")
    (tmp_path / "config.json").write_text(servers.docker_config(host))
    return nodes(tmp_path, f"oci://{host}/team/{name}")


class Spy:
    """The real store. It notes which blobs move, and can break off at one of them."""

    def __init__(self, settings, breaks_at=None):
        self._remote, self._breaks_at, self.moved = connect.to_shared(settings), breaks_at, []

    def __str__(self):
        return str(self._remote)

    def __getattr__(self, name):
        return getattr(self._remote, name)

    def _note(self, blob):
        if blob.index == self._breaks_at:
            raise interface.unavailable(self, "the line broke")
        self.moved.append(blob.index)

    def put_blob(self, blob, data):
        self._note(blob)
        self._remote.put_blob(blob, data)

    def open_blob(self, blob):
        self._note(blob)
        return self._remote.open_blob(blob)

    def open_range(self, blob, offset, size):
        if not hasattr(self._remote, "open_range"):
            return self.open_blob(blob)
        self._note(blob)
        return self._remote.open_range(blob, offset, size)


@pytest.fixture
def one_at_a_time(monkeypatch):
    monkeypatch.setattr(resumable, "THREADS", 1)
    monkeypatch.setattr(pull, "FETCH_THREADS", 1)


def fetched(settings, ref, remote=None):
    shared = SharedStore(settings, remote)
    return pull.run(settings, shared.remote, shared.find(ref), unwatched)


def blob_bytes(remote, blob):
    with remote.open_blob(blob) as stream:
        return interface.read_up_to(stream, 1 << 30)


def test_records_are_written_listed_replaced_and_deleted(pair):
    remote = connect.to_shared(pair[0])
    assert (remote.read("one-a"), remote.names("")) == (None, [])

    for name, data in (("one-a", b"old"), ("one-a", b"same"), ("one-b", b"same"), ("two", b"2")):
        remote.write(name, data)
    assert (remote.read("one-a"), sorted(remote.names("one-"))) == (b"same", ["one-a", "one-b"])

    remote.delete("one-a")
    remote.delete("one-a")
    assert (remote.read("one-a"), remote.read("one-b")) == (None, b"same")


def test_checkup_passes_and_leaves_nothing(pair):
    assert selftest.measure(pair[0]).rate > 0
    assert connect.to_shared(pair[0]).names("") == []


@pytest.mark.parametrize("encrypt", [True, False], ids=["encrypted", "plain"])
def test_snapshot_arrives_whole_on_the_other_node(pair, encrypt):
    first, second = pair[0].changed(security_encrypt=encrypt), pair[1]
    original, seen = capture(first), []

    sent = SharedStore(first).publish(original, lambda *counts: seen.append(counts))
    copy = fetched(second, ref_of(original))

    assert (copy.id, content(copy)) == (original.id, content(original))
    assert (len(sent.blobs), seen[0][0], seen[-1]) == (3, 0, (sent.size, sent.size))
    remote = connect.to_shared(first)
    assert any(SECRET in blob_bytes(remote, blob) for blob in sent.blobs) != encrypt
    assert not any("prod" in name for name in remote.names(""))
    assert SharedStore(second).find(refs.hinted("h")).descriptor.id == original.id
    files = [path for path in Path(second.state_dir).rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o077 for path in files} == {0}


def test_interrupted_upload_is_invisible_and_is_resumed(pair, one_at_a_time):
    original = capture(pair[0])
    with pytest.raises(SnapshotError, match="the line broke"):
        SharedStore(pair[0], Spy(pair[0], breaks_at=2)).publish(original, unwatched)
    assert (SharedStore(pair[1]).ids(), SharedStore(pair[1]).find(ref_of(original))) == ([], None)

    SharedStore(pair[0], spy := Spy(pair[0])).publish(original, unwatched)

    assert spy.moved == [2]
    assert content(fetched(pair[1], ref_of(original))) == content(original)
    assert spy.names("upload-") == []


def test_upload_whose_last_record_failed_sends_no_blob_again(pair):
    class Unlisted(Spy):
        def write(self, name, data, blobs=()):
            if blobs:
                raise interface.unavailable(self, "too many layers")
            self._remote.write(name, data)

    original = capture(pair[0])
    with pytest.raises(SnapshotError, match="too many layers"):
        SharedStore(pair[0], Unlisted(pair[0])).publish(original, unwatched)

    SharedStore(pair[0], spy := Spy(pair[0])).publish(original, unwatched)

    assert spy.moved == []
    assert content(fetched(pair[1], ref_of(original))) == content(original)


def test_abandoned_upload_is_cleaned_up_by_any_node(pair, one_at_a_time, monkeypatch):
    with pytest.raises(SnapshotError):
        SharedStore(pair[0], spy := Spy(pair[0], breaks_at=1)).publish(
            original := capture(pair[0]), unwatched
        )
    (marker,) = spy.names("upload-")
    assert SharedStore(pair[1]).sweep() == []

    monkeypatch.setattr(push, "ABANDONED_AFTER", -5)

    assert SharedStore(pair[1]).sweep(dry_run=True) == [original.id] == SharedStore(pair[1]).sweep()
    assert spy.names("") == []
    assert blob_bytes(spy, Blob(marker.rpartition("-")[2], 0, 0, "0" * 64)) == b""


def test_interrupted_fetch_is_invisible_and_is_resumed(pair, one_at_a_time):
    SharedStore(pair[0]).publish(original := capture(pair[0]), unwatched)
    with pytest.raises(SnapshotError, match="the line broke"):
        fetched(pair[1], ref_of(original), Spy(pair[1], breaks_at=1))
    assert Store(pair[1].store_dir).find() == []

    copy = fetched(pair[1], ref_of(original), spy := Spy(pair[1]))

    assert (sorted(spy.moved), content(copy)) == ([1, 2], content(original))
    assert os.listdir(f"{pair[1].store_dir}/incoming") == []


def test_new_capture_replaces_only_its_own_workloads(pair, monkeypatch):
    shared = SharedStore(pair[0])
    old = shared.publish(capture(pair[0]), unwatched)
    other = shared.publish(capture(pair[0], image="llm:2"), unwatched)
    new = shared.publish(original := capture(pair[0]), unwatched)
    late = shared.publish(capture(pair[1], created=1), unwatched)

    assert old.descriptor.id not in shared.ids()
    assert (
        {other.descriptor.id, new.descriptor.id, late.descriptor.id}
        >= set(shared.ids())
        > {other.descriptor.id}
    )
    assert shared.find(ref_of(original)).descriptor.id == new.descriptor.id

    for name in shared.ids():
        shared.remove(name)
    assert all(len(blob_bytes(shared.remote, blob)) == blob.size for blob in old.blobs)
    monkeypatch.setattr(push, "ABANDONED_AFTER", -5)
    assert shared.sweep() == [old.descriptor.id]
    assert shared.remote.names("") == []


def test_keys_are_rotated_without_a_gap(pair):
    path, original = pair[0].security.key_file, capture(pair[0])
    SharedStore(pair[0]).publish(original, unwatched)
    (old,), new = crypto.load(path), crypto.new()

    crypto.save(path, [new, old])
    assert SharedStore(pair[1]).find(ref_of(original))
    crypto.save(path, [new])
    assert SharedStore(pair[1]).find(ref_of(original)) is None
    with pytest.raises(SnapshotError, match=f"written with key '{old.id}'"):
        SharedStore(pair[1]).descriptor(original.id)

    SharedStore(pair[0]).publish(original, unwatched)
    assert content(fetched(pair[1], ref_of(original))) == content(original)


@pytest.mark.slow
def test_fifty_contenders_elect_one_node(pair):
    ref, start = refs.hinted("x"), threading.Barrier(10)
    shared = [SharedStore(pair[0]) for _ in range(5)]
    for each in shared:
        each.remote.write("logged-in", b"1")

    def contend(number):
        lease = Lease(shared[number % 5], ref, LeaseHolder(f"node-{number}", "t"), 3600)
        start.wait()
        failed = retry_if_exception(resumable.is_transient)
        return Retrying(retry=failed, stop=stop_after_attempt(3), reraise=True)(lease.claim)

    # Ten at a time: SeaweedFS makes those who want one name wait, at times past the timeout.
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(contend, range(50))).count(None) == 1


def test_lease_holds_while_it_is_renewed_and_ends_when_it_is_not(pair, monkeypatch):
    now = [1e9]
    monkeypatch.setattr("warmpod.transfer.lease.time", SimpleNamespace(time=lambda: now[0]))
    first, second = (
        Lease(SharedStore(settings), refs.hinted("x"), LeaseHolder(name, name), 60)
        for settings, name in zip(pair, "ab", strict=True)
    )
    for _ in range(3):
        assert first.claim() is None
        now[0] += 29
        assert second.claim().node == "a"

    again = Lease(SharedStore(pair[0]), refs.hinted("x"), LeaseHolder("a", "a"), 60)
    assert (first.claim(), again.claim(), again.release()) == (None, None, None)
    assert second.claim().node == "a"

    now[0] += 60
    assert second.claim() is None
    assert first.claim().node == "b"
    second.release()
    assert first.claim() is None


def test_store_that_is_down_or_denies_access_says_so(pair, tmp_path, monkeypatch):
    where, (closed,) = address.store(pair[0].store.shared), servers.free_ports(1)

    def failure(settings=pair[0]):
        with pytest.raises(SnapshotError) as caught:
            SharedStore(settings).find(refs.hinted("x"))
        assert caught.value.reason is Reason.STORE_UNAVAILABLE
        return caught.value.detail

    if where.kind is address.StoreKind.FOLDER:
        (tmp_path / "share").rmdir()
        assert "No such file" in failure()
        assert not (tmp_path / "share").exists()
    elif where.kind is address.StoreKind.S3:
        assert "NoSuchBucket" in failure(pair[0].changed(store_shared="s3://misspelled"))
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "SignatureDoesNotMatch" in failure()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed}")
        assert "Connection refused" in failure()
    else:
        (tmp_path / "config.json").unlink()
        assert "401" in failure()
        elsewhere = pair[0].changed(store_shared=f"oci://127.0.0.1:{closed}/a")
        assert "Connection refused" in failure(elsewhere)


def test_registry_that_cannot_delete_still_serves(tmp_path):
    (tmp_path / "server").mkdir()
    with servers.registry(tmp_path / "server", can_delete=False) as server:
        (tmp_path / "config.json").write_text(servers.docker_config(server.address))
        first, second = nodes(tmp_path, f"oci://{server.address}/snapshots")
        for _ in range(2):
            SharedStore(first).publish(original := capture(first), unwatched)

        assert fetched(second, ref_of(original)).id == original.id
        assert selftest.measure(first).undeletable


def test_skopeo_copies_a_pushed_image(registry, tmp_path):
    (tmp_path / "config.json").write_text(servers.docker_config(registry.address))
    first, second = nodes(tmp_path)
    original, (key,) = capture(first), crypto.load(first.security.key_file)
    images.publish(first, original, address.image(f"{registry.address}/pushed:v1"), key, unwatched)

    def skopeo(*arguments):
        # As root it keeps a cache in /var/lib, whatever it is told.
        private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /var/lib && "$@"', "sh"]
        command = [*private, servers.program("skopeo"), "--insecure-policy", "copy", *arguments]
        options = ["--src-tls-verify=false", "--dest-tls-verify=false"]
        subprocess.run([*command, *options, f"--authfile={tmp_path}/config.json"], check=True)

    skopeo(f"docker://{registry.address}/pushed:v1", f"oci:{tmp_path}/layout:v1")
    skopeo(f"oci:{tmp_path}/layout:v1", f"docker://{registry.address}/copied:v2")

    digest = json.loads((tmp_path / "layout/index.json").read_text())["manifests"][0]["digest"]
    for version in (":v2", f"@{digest}"):
        source, found = images.look_up(second, address.image(f"{registry.address}/copied{version}"))
        assert content(pull.run(second, source, found, unwatched)) == content(original)


@contextmanager
def counted(server):
    host, port = server.address.split(":")
    listener = socket.create_server(("127.0.0.1", 0))
    with link.running(listener, lambda: socket.create_connection((host, port))) as made:
        yield made


@pytest.fixture
def mirrored(registry, tmp_path, monkeypatch):
    """A snapshot in a registry, and the hosts.toml that containerd would read for that registry."""
    config = tmp_path / "containerd.toml"
    config.write_text(f"plugins.'io.containerd.cri.v1.images'.registry.config_path = '{tmp_path}'")
    monkeypatch.setattr(mirrors, "_USUAL_CONFIG", str(config))
    with counted(registry) as origin:
        (tmp_path / "config.json").write_text(servers.docker_config(origin.address))
        (tmp_path / origin.address).mkdir()
        first, second = nodes(tmp_path, f"oci://{origin.address}/{os.urandom(4).hex()}")
        SharedStore(first).publish(original := capture(first, 16 * MIB), unwatched)
        hosts, origin.carried = tmp_path / origin.address / "hosts.toml", 0
        yield SimpleNamespace(origin=origin, hosts=hosts, original=original, node=second)


def test_eight_nodes_behind_a_pull_through_cache_cost_the_origin_one_copy(mirrored, tmp_path):
    (tmp_path / "nginx").mkdir()
    eight = [mirrored.node.changed(state_dir=f"{tmp_path}/node-{n}") for n in range(8)]

    with servers.pull_through_cache(tmp_path / "nginx", mirrored.origin.address) as cache:
        mirrored.hosts.write_text(f'[host."http://{cache.address}"]\ncapabilities = ["pull"]')
        with ThreadPoolExecutor(8) as pool:
            copies = list(pool.map(lambda node: fetched(node, ref_of(mirrored.original)), eight))

    assert all(content(copy) == content(mirrored.original) for copy in copies)
    assert 16 * MIB < mirrored.origin.carried < 1.5 * 16 * MIB


def test_mirror_that_is_down_or_lies_costs_nothing_but_time(mirrored):
    seen = []

    class Liar(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(bytes(1000))

    with ThreadingHTTPServer(("127.0.0.1", 0), Liar) as liar:
        threading.Thread(target=liar.serve_forever, args=(0.01,)).start()
        ports = *servers.free_ports(1), liar.server_port
        mirrored.hosts.write_text("".join(f'[host."http://127.0.0.1:{p}"]\n' for p in ports))
        try:
            copy = fetched(mirrored.node, ref_of(mirrored.original))
        finally:
            liar.shutdown()

    assert content(copy) == content(mirrored.original)
    assert set(seen) == {None}
