"""The mirrors and the proxy through which containerd reaches a registry."""

import glob
import logging
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from warmpod.api import toml
from warmpod.linux import atomicfile, command_line

log = logging.getLogger(__name__)

_USUAL_CONFIG = "/etc/containerd/config.toml"
# k3s and RKE2 hide their containerd's command line.
_RANCHER_SOCKETS = "/run/k3s/"
_RANCHER_CONFIGS = "/var/lib/rancher/*/agent/etc/containerd/config.toml"
_USUAL_HOSTS = "/etc/containerd/certs.d:/etc/docker/certs.d"
# In version 2 of containerd's config, and in later ones.
_PLUGINS = ("io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_MAX_MIRRORS = 8


class Mirror(NamedTuple):
    # It ends with the API's own path, usually /v2.
    url: str
    # As requests takes them.
    verify: bool | str = True
    cert: str | tuple[str, str] | None = None
    headers: tuple[tuple[str, str], ...] = ()


class _Host(msgspec.Struct):
    """A table of a hosts.toml."""

    capabilities: list[str] = []
    ca: str | list[str] = []
    client: str | list[str | list[str]] = []
    skip_verify: bool = False
    override_path: bool = False
    header: dict[str, str | list[str]] = {}


def containerd_pid(path: str) -> int:
    """0 if it is not running, or is in another PID namespace."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as line:
        line.settimeout(1)
        line.connect(path)
        return int(
            struct.unpack_from("i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        )
    return 0


def proxies(pid: int) -> dict[str, str]:
    """containerd's proxy variables, by their names in lower case. Our own come first."""
    if any(name.lower() in _PROXY_VARIABLES for name in os.environ):
        return {}
    pairs = (entry.partition("=") for entry in _words(pid, "environ"))
    return {name.lower(): value for name, _, value in pairs if name.lower() in _PROXY_VARIABLES}


def config_of(pid: int, socket_path: str) -> str:
    # containerd may not be running, or not be visible from here.
    with suppress(OSError):
        if path := command_line.of(pid).path("--config", "-config", "-c", "--c"):
            return path
    is_rancher = socket_path.startswith(_RANCHER_SOCKETS)
    return min(glob.glob(_RANCHER_CONFIGS) if is_rancher else (), default=_USUAL_CONFIG)


def of(registry: str, config: str) -> list[Mirror]:
    """In containerd's order. A file that cannot be read is reported, and gives none."""
    table: dict[str, Any] = {}
    try:
        for document in _with_imports(config, set()):
            for plugin in _PLUGINS:
                table |= document.get("plugins", {}).get(plugin, {}).get("registry", {})
        if (listed := table.get("mirrors")) and not table.get("config_path"):
            endpoints = (listed.get(registry) or listed.get("*", {})).get("endpoint", [])
            found = [Mirror(_url(url, is_whole=urlsplit(url).path > "/")) for url in endpoints]
        else:
            found = _in_hosts_file(registry, table.get("config_path") or _USUAL_HOSTS)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        log.warning("containerd's mirrors of %s are not used: %s", registry, error)
        return []
    return [mirror for mirror in found if urlsplit(mirror.url).netloc != registry][:_MAX_MIRRORS]


def _with_imports(path: str, seen: set[str]) -> Iterator[dict[str, Any]]:
    if os.path.realpath(path) in seen or not os.path.exists(path):
        return
    seen.add(os.path.realpath(path))
    yield (document := _read(path))
    for pattern in document.get("imports", []):
        for other in sorted(glob.glob(os.path.join(os.path.dirname(path), pattern))):
            yield from _with_imports(other, seen)


def _in_hosts_file(registry: str, roots: str) -> list[Mirror]:
    name, _, port = registry.rpartition(":")
    names = [*([f"{name}_{port}_"] if port.isdigit() else []), registry, "_default"]
    folders = (os.path.join(root, name) for root in roots.split(":") for name in names)
    folder = next(filter(os.path.isdir, folders), "")
    if not folder or not os.path.exists(path := os.path.join(folder, "hosts.toml")):
        return []
    document = _read(path)
    # `server` takes the registry's own place, after the others.
    tables = document.get("host", {}) | (
        {server: document} if (server := document.get("server")) else {}
    )
    try:
        hosts = msgspec.convert(tables, dict[str, _Host])
    except msgspec.ValidationError as error:
        raise ValueError(f"{path}: {error}") from None
    return [
        _mirror(url, host, folder)
        for url, host in hosts.items()
        if not host.capabilities or "pull" in map(str.lower, host.capabilities)
    ]


def _mirror(url: str, host: _Host, folder: str) -> Mirror:
    def first(given: str | list[Any]) -> list[str]:
        item = given if isinstance(given, str) else given[0] if given else []
        return [os.path.join(folder, p) for p in ([item] if isinstance(item, str) else item) if p]

    authority, pair = first(host.ca), first(host.client)
    return Mirror(
        _url(url, host.override_path),
        verify=not host.skip_verify and (authority[0] if authority else True),
        cert=(pair[0], pair[-1]) if pair else None,
        headers=tuple(
            (n, v if isinstance(v, str) else ", ".join(v)) for n, v in host.header.items()
        ),
    )


def _url(text: str, is_whole: bool) -> str:
    url = (text if "://" in text else f"https://{text}").rstrip("/")
    return url if is_whole or url.endswith("/v2") else f"{url}/v2"


def _read(path: str) -> dict[str, Any]:
    try:
        return toml.loads(atomicfile.read_bytes(path).decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _words(pid: int, name: str) -> list[str]:
    with suppress(OSError):
        return atomicfile.read_text(f"/proc/{pid}/{name}").split("\0")
    return []
