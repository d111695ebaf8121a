"""The suite for every kind of store, on MinIO and on emulators of Google's and Azure's."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from integration import servers, test_stores
from integration.clouds import emulators
from integration.test_stores import (  # noqa: F401
    node,
    one_at_a_time,
    small_blobs_and_own_credentials,
)
from tests.cluster_of_two import nodes
from warmpod.api.errors import SnapshotError
from warmpod.transfer import selftest
from warmpod.transfer.backends import credentials

_OF_ONE_KIND = ("down_or_denies", "registry", "skopeo", "mirror", "pull_through")
globals().update(
    (name, test)
    for name, test in vars(test_stores).items()
    if name.startswith("test_") and not any(word in name for word in _OF_ONE_KIND)
)
TOKEN = "the-nodes-token"
LOGINS = {
    "s3": {},
    "gs": {"GOOGLE_SKIP_SIGNATURE": "true", "GOOGLE_BEARER_TOKEN": "none"},
    "az": {
        "AZURE_STORAGE_ACCOUNT_NAME": servers.USER,
        "AZURE_STORAGE_ACCOUNT_KEY": emulators.AZURE_KEY,
    },
}


@pytest.fixture(scope="module", params=list(LOGINS))
def cloud(request, tmp_path_factory):
    emulator = {"s3": emulators.minio, "gs": emulators.gcs, "az": emulators.azurite}[request.param]
    with emulator(tmp_path_factory.mktemp(request.param)) as server:
        yield (
            request.param,
            f"http://{server.address}" + f"/{servers.USER}" * (request.param == "az"),
        )


@pytest.fixture
def given(tmp_path, monkeypatch):
    """Writes a node's credentials, as the chart does from a Secret."""
    (folder := tmp_path / "credentials").mkdir()
    monkeypatch.setattr(credentials, "FOLDER", str(folder))

    def write(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, "")
            monkeypatch.delenv(name)
            (folder / name).write_text(f"{value}\n")

    return write


@pytest.fixture
def pair(cloud, given, tmp_path):
    given(LOGINS[cloud[0]])
    both = nodes(tmp_path, f"{cloud[0]}://{servers.BUCKET}/{os.urandom(4).hex()}")
    return [one.changed(store_endpoint=cloud[1], store_region="eu-west-1") for one in both]


class Sts(BaseHTTPRequestHandler):
    """Gives the store's login for TOKEN. Its server's `fault` spoils the answer."""

    def do_POST(self):
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        is_known = f"WebIdentityToken={TOKEN}" in self.path + form
        login = f"<AccessKeyId>{servers.USER}</AccessKeyId><SessionToken></SessionToken>"
        login += f"<SecretAccessKey>{servers.PASSWORD}</SecretAccessKey>"
        login += "<Expiration>2100-01-01T00:00:00Z</Expiration>"
        name = "AssumeRoleWithWebIdentityResult"
        status, body = 200, f"<R><{name}><Credentials>{login}</Credentials></{name}></R>"
        if self.server.fault == "hangs up":
            return
        if self.server.fault == "denies" or not is_known:
            status, body = 403, "<Error><Code>AccessDenied</Code></Error>"
        self.send_response(status)
        self.send_header("Content-Length", len(body) + (self.server.fault == "breaks off"))
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def sts(given, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (token := tmp_path / "token").write_text(TOKEN)
    with HTTPServer(("127.0.0.1", 0), Sts) as server:
        server.fault = None
        # The library sends a token over HTTPS only.
        servers.use_tls(server, pem := tmp_path / "pem")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        given(
            {
                "AWS_REGION": "eu-west-1",
                "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/warmpod",
                "AWS_WEB_IDENTITY_TOKEN_FILE": token,
                "AWS_ENDPOINT_URL_STS": f"https://127.0.0.1:{server.server_port}",
                "SSL_CERT_FILE": pem,
            }
        )
        yield server
        server.shutdown()


def measure_s3(folder, address):
    settings = nodes(folder, f"s3://{servers.BUCKET}")[0]
    return selftest.measure(settings.changed(store_endpoint=f"http://{address}"))


def test_s3_takes_a_web_identity(sts, tmp_path):
    with emulators.minio(tmp_path) as server:
        assert measure_s3(tmp_path, server.address).rate > 0


@pytest.mark.parametrize("fault", ["denies", "hangs up", "breaks off"])
def test_error_of_a_web_identity_does_not_show_the_token(sts, tmp_path, fault):
    """The error goes into a pod's events, and the library sends the token in a URL."""
    sts.fault = fault

    with pytest.raises(SnapshotError) as raised:
        measure_s3(tmp_path, f"127.0.0.1:{sts.server_port}")

    assert TOKEN not in str(raised.value) and "Debug source" not in str(raised.value)
