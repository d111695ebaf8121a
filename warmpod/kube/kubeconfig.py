"""Connect to the API server with whatever a kubeconfig holds, as the kubelet itself would."""

import base64
import math
import os
import ssl
import subprocess
import time
from typing import NamedTuple

import msgspec
import urllib3
import yaml

from warmpod.api.errors import printable
from warmpod.kube.api import Json, seconds_of
from warmpod.linux import atomicfile, syscalls

_PLUGIN_TIMEOUT = 30
# The kubelet renews its certificate, and a token's file may change.
_LIFE = 600


class Connection(NamedTuple):
    server: str
    pool: urllib3.PoolManager
    headers: dict[str, str]
    # On the monotonic clock.
    expires: float


def connect(path: str, token: str = "") -> Connection:
    """With `token`, the file's own credentials are not used. Raises OSError or ValueError."""
    cluster, user = _current(path)
    folder, headers, life = os.path.dirname(path), {}, math.inf
    user = {"token": token} if token else user

    def content(table: Json, key: str) -> bytes:
        if data := table.get(f"{key}-data"):
            return base64.b64decode(data)
        return atomicfile.read_bytes(os.path.join(folder, table[key])) if table.get(key) else b""

    authority = content(cluster, "certificate-authority")
    pair = content(user, "client-certificate"), content(user, "client-key")
    token = content(user, "tokenFile").decode().strip() or user.get("token", "")
    if user.get("exec") and not (token or pair[0]):
        status = _run_plugin(user["exec"], folder, cluster, authority)
        token = status.get("token", "")
        pair = (
            status.get("clientCertificateData", "").encode(),
            status.get("clientKeyData", "").encode(),
        )
        if end := status.get("expirationTimestamp"):
            life = seconds_of(end) - time.time()
    elif user.get("auth-provider") and not (token or pair[0]):
        raise ValueError("its auth-provider is not supported; use an exec plugin")
    if token:
        headers = {"Authorization": f"Bearer {token}"}
    elif user.get("username"):
        headers = urllib3.make_headers(basic_auth=f"{user['username']}:{user.get('password', '')}")
    context = _tls(authority, pair, bool(cluster.get("insecure-skip-tls-verify")))
    options: Json = {"ssl_context": context, "cert_reqs": context.verify_mode, "maxsize": 8}
    if name := cluster.get("tls-server-name"):
        options["server_hostname"] = name
    proxy, server = cluster.get("proxy-url"), cluster["server"].rstrip("/")
    pool = urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)
    url = server if "://" in server else f"https://{server}"
    return Connection(url, pool, headers, time.monotonic() + min(life, _LIFE))


def _current(path: str) -> tuple[Json, Json]:
    def named(kind: str, name: str | None) -> Json:
        found = (entry for entry in document.get(f"{kind}s") or () if entry["name"] == name)
        return next((dict(entry.get(kind) or {}) for entry in found), {})

    try:
        document = yaml.safe_load(atomicfile.read_bytes(path)) or {}
        context = named("context", document.get("current-context"))
        cluster, user = named("cluster", context.get("cluster")), named("user", context.get("user"))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a kubeconfig: {' '.join(str(error).split())}") from None
    if not cluster.get("server"):
        raise ValueError(f"the current context of {path} names no server")
    return cluster, user


def _run_plugin(plugin: Json, folder: str, cluster: Json, authority: bytes) -> Json:
    spec: Json = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        data = base64.b64encode(authority).decode()
        spec["cluster"] = {"server": cluster["server"], "certificate-authority-data": data}
    request = {"kind": "ExecCredential", "apiVersion": plugin.get("apiVersion"), "spec": spec}
    variables = {entry["name"]: entry["value"] for entry in plugin.get("env") or ()}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    name = plugin["command"]
    try:
        done = subprocess.run(
            [os.path.join(folder, name) if "/" in name else name, *(plugin.get("args") or ())],
            env={"HOME": os.path.expanduser("~"), **os.environ, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PLUGIN_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"the plugin {name} did not finish within {_PLUGIN_TIMEOUT} s") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"the plugin {name} failed: {printable(said) or done.returncode}")
    try:
        return dict(msgspec.json.decode(done.stdout)["status"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"the plugin {name} printed no ExecCredential") from None


def _tls(authority: bytes, pair: tuple[bytes, bytes], is_insecure: bool) -> ssl.SSLContext:
    """Python's default context refuses the CA of an old cluster, which has no key identifiers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if is_insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif authority:
        context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    else:
        context.load_default_certs()
    if pair[0]:
        with syscalls.closing(os.memfd_create("credentials")) as fd:
            os.write(fd, b"\n".join(pair))
            context.load_cert_chain(syscalls.through(fd))
    return context
