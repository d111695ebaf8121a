"""A store in Google Cloud Storage or Azure Blob Storage. obstore finds the credentials."""

import datetime
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import AzureStore, GCSStore

from warmpod.api.address import Address, StoreKind
from warmpod.transfer.backends import interface
from warmpod.transfer.backends.interface import Blob, Content, Readable, StoreStream, failing_as

_ERRORS = (exceptions.BaseError, OSError, ValueError)
_TAKEN = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
# An upload holds one part of each blob in memory. A part has at least 5 MiB.
_PART, _READ = 8 << 20, 1 << 20


class Bucket:
    def __init__(self, address: Address, endpoint: str) -> None:
        self._address = address
        silence = datetime.timedelta(seconds=interface.SILENCE)
        client: Any = {"connect_timeout": "5s", "timeout": "1h", "read_timeout": silence}
        client["allow_http"] = endpoint.startswith("http://")
        if authority := os.environ.get("SSL_CERT_FILE"):
            with open(authority, "rb") as file:
                client["root_certificate"] = file.read()
        options: Any = {"prefix": address.path or None, "client_options": client}
        options["retry_config"] = {"max_retries": 1, "retry_timeout": silence}
        is_google = address.kind is StoreKind.GCS
        if endpoint:
            options["config"] = {"base_url" if is_google else "endpoint": endpoint}
        with failing_as(self, *_ERRORS):
            self._store = (GCSStore if is_google else AzureStore)(address.place, **options)

    def __str__(self) -> str:
        return str(self._address)

    def read(self, name: str) -> bytes | None:
        with failing_as(self, *_ERRORS), suppress(FileNotFoundError):
            return interface.read_record(self._stream(f"records/{name}"), self)
        return None

    def write(self, name: str, data: bytes, blobs: Sequence[Blob] = ()) -> None:
        with failing_as(self, *_ERRORS):
            obstore.put(self._store, f"records/{name}", data, use_multipart=False)

    def create(self, name: str, data: bytes) -> bool:
        with failing_as(self, *_ERRORS), suppress(*_TAKEN):
            obstore.put(self._store, f"records/{name}", data, mode="create", use_multipart=False)
            return True
        return False

    def names(self, prefix: str) -> list[str]:
        """The library takes a prefix only up to a slash."""
        found = (key.removeprefix("records/") for key in self._keys("records"))
        return [name for name in found if name.startswith(prefix)]

    def delete(self, name: str) -> None:
        self._delete(f"records/{name}")

    def put_blob(self, blob: Blob, content: Content) -> None:
        content.rewind()
        parts = iter(lambda: content.read(_READ), b"")
        with failing_as(self, exceptions.BaseError, FileNotFoundError):
            obstore.put(self._store, _key(blob), parts, chunk_size=_PART, max_concurrency=1)

    def has_blob(self, blob: Blob) -> bool:
        with failing_as(self, *_ERRORS), suppress(FileNotFoundError):
            return obstore.head(self._store, _key(blob))["size"] == blob.size
        return False

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]:
        return self._opened(blob, None)

    def open_range(self, blob: Blob, offset: int, size: int) -> AbstractContextManager[Readable]:
        # The last range is open, so that a blob which is too long is noticed.
        is_last = offset + size >= blob.size
        return self._opened(blob, {"offset": offset} if is_last else (offset, offset + size))

    def drop_blobs(self, upload: str) -> None:
        for key in self._keys(f"blobs/{upload}"):
            self._delete(key)

    @contextmanager
    def _opened(self, blob: Blob, span: object) -> Iterator[Readable]:
        stream: Readable = io.BytesIO()
        with failing_as(self, *_ERRORS), suppress(FileNotFoundError):
            stream = self._stream(_key(blob), span)
        yield stream

    def _stream(self, key: str, span: Any = None) -> Readable:
        reply = obstore.get(self._store, key, options={"range": span} if span else None)
        return StoreStream(_Parts(iter(reply.stream(_READ))), self, *_ERRORS)

    def _keys(self, folder: str) -> list[str]:
        with failing_as(self, *_ERRORS):
            return [item["path"] for page in obstore.list(self._store, folder) for item in page]

    def _delete(self, key: str) -> None:
        with failing_as(self, *_ERRORS), suppress(FileNotFoundError):
            obstore.delete(self._store, key)


class _Parts:
    def __init__(self, parts: Iterator[Any]) -> None:
        self._parts, self._left = parts, memoryview(b"")

    def read(self, size: int, /) -> bytes:
        left = self._left or memoryview(next(self._parts, b""))
        self._left = left[size:]
        return bytes(left[:size])


def _key(blob: Blob) -> str:
    return f"blobs/{blob.upload}/{blob.index}"
