"""The API client, against a server that is busy."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.cri_proxy.clients import kube
from warmpod.lifecycle.plan import Pod


@pytest.fixture
def server(tmp_path):
    """A client, the Retry-After of each refusal to come, and the times of the requests."""
    refusals, times = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            times.append(time.monotonic())
            self.send_response(429 if refusals else 200)
            self.send_header("Retry-After", refusals.pop(0) if refusals else "")
            self.end_headers()
            self.wfile.write(b'{"message": "said"}')

    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        cluster = {"name": "c", "cluster": {"server": f"http://127.0.0.1:{running.server_port}"}}
        contexts = [{"name": "x", "context": {"cluster": "c"}}]
        config = {"current-context": "x", "contexts": contexts, "clusters": [cluster]}
        (tmp_path / "config").write_text(json.dumps(config))
        client = kube.Kube(Settings().changed(kubernetes_kubeconfig=str(tmp_path / "config")))
        yield client, refusals, times
        running.shutdown()


def read(client):
    return asyncio.run(client.read("the pod", lambda: client.api.get("/")))


def test_read_outlasts_its_time_limit_while_the_server_asks_it_to_wait(server, monkeypatch):
    client, refusals, times = server
    monkeypatch.setattr(kube, "TIMEOUT", 0.5)
    refusals += ["2", "at noon"]

    assert read(client) == {"message": "said"}
    assert times[1] - times[0] >= 2 and times[2] - times[1] >= 1


@pytest.mark.parametrize(("uid", "is_present"), [("own", True), ("static", True), ("other", False)])
def test_static_pod_is_present_while_its_mirror_is(server, monkeypatch, uid, is_present):
    client, _, _ = server
    mirror = {"metadata": {"uid": "own", "annotations": {"kubernetes.io/config.mirror": "static"}}}
    monkeypatch.setattr(client.api, "call", lambda *_: mirror)

    found = asyncio.run(client.pod_if_present(Pod(namespace="prod", name="llm", uid=uid)))

    assert found == (mirror if is_present else None)


def test_wait_that_is_too_long_is_not_begun(server):
    client, refusals, times = server
    refusals.append("3600")

    with pytest.raises(SnapshotError, match="the pod cannot be read: said"):
        read(client)
    assert len(times) == 1
