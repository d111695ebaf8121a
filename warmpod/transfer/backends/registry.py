"""A store in one repository of an OCI registry.

A record is an artifact: its name is the tag, its data the config, and its blobs the layers.
"""

import hashlib
import io
import logging
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import msgspec
import requests

from warmpod.api.address import Address
from warmpod.api.errors import SnapshotError
from warmpod.transfer.backends import interface
from warmpod.transfer.backends.interface import Blob, Content, Readable, StoreStream
from warmpod.transfer.backends.mirrors import Mirror
from warmpod.transfer.backends.registry_client import ERRORS, RegistryClient

log = logging.getLogger(__name__)

T = TypeVar("T")

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = "application/vnd.warmpod.record.v1+json"
_LAYER = "application/vnd.warmpod.blob.v1"
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
# A registry has no exclusive write. The writer whose record is there after this long wins.
_CREATE_WAIT = 0.3
_MAX_PAGES = 1000
# Google's registries refuse to delete a manifest that has a tag. Others refuse to delete a tag.
_HAS_TAG = (400, 409, 412)


class _Descriptor(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str
    size: int


class _Manifest(msgspec.Struct, rename="camel", kw_only=True):
    schema_version: int = 2
    media_type: str = _MANIFEST
    config: _Descriptor
    layers: list[_Descriptor]
    annotations: dict[str, str] = {}


class _Tags(msgspec.Struct):
    tags: list[str] | None = None


class Registry:
    def __init__(
        self,
        address: Address,
        has_tls: bool,
        proxies: Mapping[str, str] = {},
        mirrors: Sequence[Mirror] = (),
    ) -> None:
        self._client, self._place = RegistryClient(address, has_tls, proxies), address.place
        self._mirrors = [RegistryClient(address, has_tls, proxies, mirror) for mirror in mirrors]

    def __str__(self) -> str:
        return str(self._client)

    def read(self, name: str) -> bytes | None:
        if (data := self._manifest(name)) is None:
            return None
        config = self._decoded(data, _Manifest).config
        if config.media_type != _CONFIG or not _DIGEST.fullmatch(config.digest):
            raise interface.unavailable(self, f"{name} is not a snapshot image")
        record = self._body(self._client.request("GET", f"blobs/{config.digest}"))
        if _digest(record) != config.digest:
            raise interface.unavailable(self, f"{name} does not match its digest")
        return record

    def write(self, name: str, data: bytes, blobs: Sequence[Blob] = ()) -> None:
        self._put_manifest(name, self._artifact(name, data, blobs))

    def create(self, name: str, data: bytes) -> bool:
        if self._manifest(name) is not None:
            return False
        # The config is uploaded first, to keep the check and the write close together.
        ours, started = self._artifact(name, data, ()), time.monotonic()
        if self._manifest(name) is not None:
            return False
        self._put_manifest(name, ours)
        time.sleep(max(_CREATE_WAIT, 2 * (time.monotonic() - started)))
        return self._manifest(name) == ours

    def names(self, prefix: str) -> list[str]:
        found, url = [], "tags/list"
        for _ in range(_MAX_PAGES):
            reply = self._client.request("GET", url, allowed=(404,))
            data = self._body(reply)
            found += (reply.ok and self._decoded(data, _Tags).tags) or []
            if not (url := reply.links.get("next", {}).get("url", "")):
                break
        return [name for name in found if name.startswith(prefix)]

    def delete(self, name: str) -> None:
        if (data := self._manifest(name)) is None:
            return
        url = f"manifests/{_digest(data)}"
        with self._client.request("DELETE", url, allowed=(404, *_HAS_TAG)) as reply:
            has_tag = reply.status_code in _HAS_TAG
        if has_tag:
            self._body(self._client.request("DELETE", f"manifests/{name}", allowed=(404,)))
            self._body(self._client.request("DELETE", url, allowed=(404,)))

    def put_blob(self, blob: Blob, content: Content) -> None:
        self._upload(_SizedContent(content, blob.size), lambda: f"sha256:{content.sha256()}")

    def has_blob(self, blob: Blob) -> bool:
        with self._client.request("HEAD", f"blobs/sha256:{blob.sha256}", allowed=(404,)) as reply:
            return reply.ok

    @contextmanager
    def open_blob(self, blob: Blob) -> Iterator[Readable]:
        """Whole, because a cache would fetch all of it for each range.

        Only blobs come from mirrors: they never change, and a cached record could be stale.
        """
        path = f"blobs/sha256:{blob.sha256}"
        for mirror in self._mirrors:
            try:
                reply = mirror.request("GET", f"{path}?ns={self._place}")
            except SnapshotError as failure:
                self._drop(mirror, failure)
                continue
            try:
                with reply:
                    yield StoreStream(reply.raw, mirror, *ERRORS)
                return
            except SnapshotError as failure:
                # Wrong bytes too say nothing about the snapshot. The next attempt goes elsewhere.
                self._drop(mirror, failure)
                raise interface.unavailable(mirror, failure.detail) from None
        with self._client.request("GET", path, allowed=(404,)) as reply:
            yield StoreStream(reply.raw, self, *ERRORS) if reply.ok else io.BytesIO()

    def drop_blobs(self, upload: str, only: Collection[int] | None = None) -> None:
        """The registry's own garbage collection removes the blobs that no manifest names."""

    def _drop(self, mirror: RegistryClient, failure: SnapshotError) -> None:
        if mirror in self._mirrors:
            self._mirrors = [other for other in self._mirrors if other is not mirror]
            log.warning(
                "mirror %s is not used for the rest of this fetch: %s", mirror, failure.detail
            )

    def _manifest(self, name: str) -> bytes | None:
        headers = {"Accept": _MANIFEST}
        reply = self._client.request("GET", f"manifests/{name}", None, headers, allowed=(404,))
        data = self._body(reply)
        if reply.ok and _DIGEST.fullmatch(name) and _digest(data) != name:
            raise interface.unavailable(self, f"{name} does not match its digest")
        return data if reply.ok else None

    def _artifact(self, name: str, data: bytes, blobs: Sequence[Blob]) -> bytes:
        self._upload(data, lambda: _digest(data))
        layers = [_Descriptor(_LAYER, f"sha256:{blob.sha256}", blob.size) for blob in blobs]
        manifest = _Manifest(
            config=_Descriptor(_CONFIG, _digest(data), len(data)),
            # Some registries refuse a manifest without a layer.
            layers=layers or [_Descriptor(_LAYER, _digest(data), len(data))],
            # Deleting a manifest takes all of its tags, so no two records may share one.
            annotations={"io.warmpod.record": name},
        )
        return msgspec.json.encode(manifest)

    def _put_manifest(self, name: str, data: bytes) -> None:
        headers = {"Content-Type": _MANIFEST}
        self._body(self._client.request("PUT", f"manifests/{name}", data, headers))

    def _upload(self, body: bytes | Iterable[bytes], digest: Callable[[], str]) -> None:
        """One stream, with no Content-Range: GHCR limits chunks to 4 MiB, and Google takes none."""
        headers = {"Content-Type": "application/octet-stream"}
        url = self._upload_url(self._client.request("POST", "blobs/uploads/"))
        url = self._upload_url(self._client.request("PATCH", url, body, headers))
        url += f"{'&' if '?' in url else '?'}digest={digest()}"
        self._body(self._client.request("PUT", url))

    def _upload_url(self, reply: requests.Response) -> str:
        self._body(reply)
        if "Location" not in reply.headers:
            raise interface.unavailable(self, "it did not say where to send a blob")
        return reply.headers["Location"]

    def _body(self, reply: requests.Response) -> bytes:
        with reply:
            return interface.read_record(StoreStream(reply.raw, self, *ERRORS), self)

    def _decoded(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (ValueError, RecursionError):
            raise interface.unavailable(self, "its answer is not that of a registry") from None


class _SizedContent:
    """requests sends what has a length with that length, and may have to send it twice."""

    def __init__(self, content: Content, size: int) -> None:
        self._content, self._size = content, size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[bytes]:
        self._content.rewind()
        return iter(lambda: self._content.read(2 << 20), b"")


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
