"""A registry as the hosted ones are: TLS, scoped tokens that expire, and no chunked upload.

Like Artifact Registry it deletes no manifest that has a tag.
"""

import base64
import hashlib
import http.client
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from integration import servers
from tests.cluster_of_two import MIB, capture, content, nodes, ref_of, unwatched
from warmpod.api import address
from warmpod.transfer import pull, selftest
from warmpod.transfer.shared import SharedStore

LOGIN = "Basic " + base64.b64encode(f"{servers.USER}:{servers.PASSWORD}".encode()).decode()
USES = 12


@pytest.fixture
def node():
    """These need none."""


class Front(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        body, tokens = self.rfile.read(int(self.headers["Content-Length"] or 0)), self.server.tokens
        host, given = self.headers["Host"], self.headers["Authorization"] or ""
        if self.path.startswith("/token"):
            scope = "".join(parse_qs(urlsplit(self.path).query).get("scope", []))
            tokens[token := os.urandom(8).hex()] = [scope] * USES * (given == LOGIN)
            return self.answer(200, body=json.dumps({"token": token}).encode())
        needed = "pull" if self.command in ("GET", "HEAD") else "pull,push"
        if not (left := tokens.get(given.removeprefix("Bearer "))) or needed not in left.pop():
            scope = f'service="front",scope="repository:team/snapshots:{needed}"'
            return self.answer(
                401, {"Www-Authenticate": f'Bearer realm="https://{host}/token",{scope}'}
            )
        if "Content-Range" in self.headers:
            return self.answer(416)
        if status := self.as_google(body):
            return self.answer(status)
        behind = http.client.HTTPConnection(self.server.behind)
        headers = {**self.headers, "Authorization": LOGIN, "X-Forwarded-Proto": "https"}
        behind.request(self.command, self.path, body, headers)
        reply = behind.getresponse()
        kept = [header for header in reply.getheaders() if header[0] != "Transfer-Encoding"]
        return self.answer(reply.status, kept, reply.read())

    def as_google(self, body):
        tags, (*_, kind, name) = self.server.tags, self.path.split("/")
        if (self.command, kind) == ("PUT", "manifests"):
            tags[name] = f"sha256:{hashlib.sha256(body).hexdigest()}"
        if (self.command, kind) == ("DELETE", "manifests"):
            if name in tags.values():
                return 400
            # The registry behind it cannot delete a tag. It drops it with the manifest.
            return 202 if tags.pop(name, None) else None
        return None

    do_HEAD = do_POST = do_PATCH = do_PUT = do_DELETE = do_GET


@pytest.mark.slow
def test_snapshot_travels_through_it_with_a_credential_helper(tmp_path, monkeypatch):
    pem, helper = tmp_path / "pem", tmp_path / "docker-credential-cloud"
    answer = json.dumps({"Username": servers.USER, "Secret": servers.PASSWORD})
    helper.write_text(f"#!/bin/sh\ncat >/dev/null\necho '{answer}'\n")
    helper.chmod(0o700)
    monkeypatch.setattr(address, "has_tls", lambda *_: True)
    for name in ("DOCKER_CONFIG", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with servers.registry(tmp_path) as real, ThreadingHTTPServer(("127.0.0.1", 0), Front) as front:
        servers.use_tls(front, pem)
        front.tokens, front.behind, host = {}, real.address, f"127.0.0.1:{front.server_port}"
        front.tags = {}
        threading.Thread(target=front.serve_forever, daemon=True).start()
        (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {host: "cloud"}}))
        first, second = nodes(tmp_path, f"oci://{host}/team/snapshots")

        SharedStore(first).publish(original := capture(first, 9 * MIB), unwatched)
        shared = SharedStore(second)
        copy = pull.run(second, shared.remote, shared.find(ref_of(original)), unwatched)
        shared.remove(original.id)
        assert not shared.ids(original.id) and not selftest.measure(second).undeletable

        front.shutdown()
    assert content(copy) == content(original)
    assert len(front.tokens) > 3
