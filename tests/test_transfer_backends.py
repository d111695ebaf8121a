"""What the backends read and send, checked against fakes."""

import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from tenacity import wait_none

from warmpod.api import address
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.transfer import resumable
from warmpod.transfer.backends import connect, credentials, mirrors, registry_client
from warmpod.transfer.backends.buckets import Bucket
from warmpod.transfer.backends.interface import Blob, read_up_to


@pytest.mark.parametrize("store", ["/mnt/share", "s3://bucket", "oci://registry.example/a"])
def test_library_of_each_kind_of_store_loads(store):
    connect.load_library(address.store(store))


def test_aws_profile_gives_what_no_variable_does(monkeypatch, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[default]\nregion = a\n[profile ci]\nregion = b\n")
    (tmp_path / ".aws/credentials").write_text("[ci]\naws_secret_access_key = 100%\n")
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "AWS_PROFILE": "ci"})

    assert credentials.aws_profile() == {"region": "b", "secret_access_key": "100%"}
    os.environ["AWS_ACCESS_KEY_ID"] = "of another key"
    assert credentials.aws_profile() == {"region": "b"}


def test_aws_profile_that_assumes_a_role_is_refused(monkeypatch, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[default]\nrole_arn = a\naws_access_key_id = b\n")
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})

    with pytest.raises(SnapshotError, match="has role_arn, which warmpod does not support"):
        Bucket(address.store("s3://bucket"), "")


def test_download_that_breaks_off_is_the_stores_fault_and_shows_no_dump(monkeypatch):
    class Cut(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "9")
            self.end_headers()
            self.wfile.write(b"half")

    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Cut) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        bucket = Bucket(address.store("s3://bucket"), f"http://127.0.0.1:{server.server_port}")
        with bucket.open_blob(Blob("u", 0, 9)) as stream, pytest.raises(SnapshotError) as raised:
            read_up_to(stream, 9)

    assert raised.value.reason is Reason.STORE_UNAVAILABLE
    assert "Debug source" not in raised.value.detail


@pytest.fixture
def registry(monkeypatch):
    """A client, the statuses that its server will answer with, and the bodies that it got."""
    statuses, bodies = [], []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(statuses.pop(0))
            self.end_headers()

        do_PUT = do_PATCH = answer

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(registry_client, "_BACKOFF", wait_none())
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        where = address.store(f"oci://127.0.0.1:{server.server_port}/a")
        yield registry_client.RegistryClient(where, is_secure=False), statuses, bodies
        server.shutdown()


def test_registry_request_is_repeated_after_a_server_error(registry):
    client, statuses, bodies = registry
    statuses += [500, 503, 201]

    with client.request("PUT", "manifests/one", b"1") as reply:
        assert (reply.status_code, bodies) == (201, [b"1"] * 3)


@pytest.mark.parametrize(
    ("method", "status", "attempts"), [("PUT", 500, 5), ("PUT", 400, 1), ("PATCH", 500, 1)]
)
def test_registry_error_that_lasts_is_reported(registry, method, status, attempts):
    client, statuses, bodies = registry
    statuses += [status] * 9

    with pytest.raises(SnapshotError, match=f"it answered {status}"):
        client.request(method, "manifests/one", b"1")

    assert len(bodies) == attempts


@pytest.mark.parametrize(
    ("reason", "attempts"), [(Reason.STORE_UNAVAILABLE, 4), (Reason.SNAPSHOT_DAMAGED, 1)]
)
def test_blob_is_retried_only_while_the_store_is_unavailable(monkeypatch, reason, attempts):
    monkeypatch.setattr(resumable, "BACKOFF", wait_none())
    moves, seen = [], []

    def move(blob, advance):
        moves.append(blob)
        advance(5)
        raise SnapshotError(reason, "it broke")

    with pytest.raises(SnapshotError, match="it broke"):
        resumable.run(move, [Blob("u", 0, 9)], 0, 9, lambda done, _: seen.append(done))

    assert (len(moves), max(seen), seen[-1]) == (attempts, 5, 0)


def test_registry_is_reached_through_containerds_proxy(monkeypatch):
    asked = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        variables = {"HTTP_PROXY": f"http://127.0.0.1:{server.server_port}"}
        deadline = time.monotonic() + 10
        with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=variables) as containerd:
            # A process has no environment for a moment during its exec.
            while not (proxies := mirrors.proxies(containerd.pid)):
                assert time.monotonic() < deadline
        assert proxies == {"http_proxy": variables["HTTP_PROXY"]}
        where = address.store("oci://registry.invalid/a")
        registry_client.RegistryClient(where, False, proxies).request("GET", "tags/list").close()

    assert asked == ["http://registry.invalid/v2/a/tags/list"]
