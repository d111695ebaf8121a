"""A store in S3, Google Cloud Storage or Azure Blob Storage. obstore finds the credentials."""

import configparser
import datetime
import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from warmpod.api.address import Address, StoreKind
from warmpod.api.errors import SnapshotError
from warmpod.transfer.backends import credentials, interface
from warmpod.transfer.backends.interface import Blob, Content, Readable, failing_as

_ERRORS = (exceptions.BaseError, OSError, ValueError)
_KINDS = {StoreKind.S3: S3Store, StoreKind.GCS: GCSStore, StoreKind.AZURE: AzureStore}
_TAKEN = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
# An upload holds one part of each blob in memory. A part has at least 5 MiB.
_PART = 8 << 20
# Each download holds several chunks, and a fetch has 32 downloads.
_CHUNK = 256 << 10
# The library's errors are long, and the server's or the kernel's reason is at their end.
_CAUSE = re.compile(r'(?:status code|message): "?(.*?)(?:",\n|\n\nDebug source)', re.DOTALL)


class Bucket:
    def __init__(self, address: Address, endpoint: str, region: str = "") -> None:
        self._address = address
        silence = datetime.timedelta(seconds=interface.SILENCE)
        client: Any = {"connect_timeout": "5s", "timeout": "1h", "read_timeout": silence}
        if authority := os.environ.get("SSL_CERT_FILE"):
            with open(authority, "rb") as file:
                client["root_certificate"] = file.read()
        options: Any = {"prefix": address.path or None, "client_options": client}
        options["retry_config"] = {"max_retries": 1, "retry_timeout": silence}
        kind: Any = _KINDS[address.kind]
        with failing_as(self, configparser.Error), self._calling():
            config: dict[str, str] = {}
            if kind is S3Store:
                config = _s3_config(endpoint, region)
            elif endpoint:
                config["base_url" if kind is GCSStore else "endpoint"] = endpoint
            client["allow_http"] = config.get("endpoint", endpoint).startswith("http://")
            self._store = kind(address.place, config=config, **options)

    def __str__(self) -> str:
        return str(self._address)

    def read(self, name: str) -> bytes | None:
        with self._calling(FileNotFoundError):
            return interface.read_record(self._stream(f"records/{name}"), self)
        return None

    def write(self, name: str, data: bytes, blobs: Sequence[Blob] = ()) -> None:
        with self._calling():
            obstore.put(self._store, f"records/{name}", data, use_multipart=False)

    def create(self, name: str, data: bytes) -> bool:
        with self._calling(*_TAKEN):
            obstore.put(self._store, f"records/{name}", data, mode="create", use_multipart=False)
            return True
        return False

    def names(self, prefix: str) -> list[str]:
        """The library takes a prefix only up to a slash. S3 lists in order, from any key on."""
        start = f"records/{prefix}"
        is_s3 = self._address.kind is StoreKind.S3
        # Some servers skip a whole folder if the offset is the folder's name.
        offset = start[:-1] if is_s3 and len(prefix) > 1 else None
        found: list[str] = []
        with self._calling():
            for page in obstore.list(self._store, "records", offset=offset):
                keys = [item["path"] for item in page]
                found += [key.removeprefix("records/") for key in keys if key.startswith(start)]
                if is_s3 and keys[-1][: len(start)] > start:
                    break
        return found

    def delete(self, name: str) -> None:
        self._delete(f"records/{name}")

    def put_blob(self, blob: Blob, content: Content) -> None:
        content.rewind()
        parts = iter(lambda: content.read(_PART), b"")
        # An iterator is always sent as a multipart upload, which takes three requests.
        body = parts if blob.size > _PART else b"".join(parts)
        try:
            obstore.put(self._store, _key(blob), body, chunk_size=_PART, max_concurrency=1)
        # Any other OSError is that of the node's own disk.
        except (exceptions.BaseError, FileNotFoundError) as error:
            raise self._unavailable(error) from None

    def has_blob(self, blob: Blob) -> bool:
        with self._calling(FileNotFoundError):
            return obstore.head(self._store, _key(blob))["size"] == blob.size
        return False

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]:
        return self._opened(blob, None)

    def open_range(self, blob: Blob, offset: int, size: int) -> AbstractContextManager[Readable]:
        # The last range is open, so that a blob which is too long is noticed.
        is_last = offset + size >= blob.size
        return self._opened(blob, {"offset": offset} if is_last else (offset, offset + size))

    def drop_blobs(self, upload: str, only: Collection[int] | None = None) -> None:
        folder = f"blobs/{upload}"
        for key in self._keys(folder) if only is None else [f"{folder}/{index}" for index in only]:
            self._delete(key)

    @contextmanager
    def _calling(self, *expected: type[Exception]) -> Iterator[None]:
        """An `expected` error is dropped. Any other is reported as the store's."""
        try:
            yield
        except _ERRORS as error:
            is_bucket_missing = re.search("NoSuchBucket|ContainerNotFound", str(error))
            if is_bucket_missing or not isinstance(error, expected):
                raise self._unavailable(error) from None

    def _unavailable(self, error: Exception) -> SnapshotError:
        cause = _CAUSE.search(str(error))
        said = re.sub(r"<\?xml.*?>\s*", "", cause[1]) if cause else str(error)
        # What follows is a dump of the request, which may hold a token.
        return interface.unavailable(self, said.partition("\n\nDebug source")[0])

    @contextmanager
    def _opened(self, blob: Blob, span: object) -> Iterator[Readable]:
        stream: Readable = io.BytesIO()
        with self._calling(FileNotFoundError):
            stream = self._stream(_key(blob), span)
        yield stream

    def _stream(self, key: str, span: Any = None) -> Readable:
        reply = obstore.get(self._store, key, options={"range": span} if span else None)

        def parts() -> Iterator[Any]:
            with self._calling():
                yield from reply.stream(_CHUNK)

        return _Parts(parts())

    def _keys(self, folder: str) -> list[str]:
        with self._calling():
            return [item["path"] for page in obstore.list(self._store, folder) for item in page]

    def _delete(self, key: str) -> None:
        with self._calling(FileNotFoundError):
            obstore.delete(self._store, key)


def _s3_config(endpoint: str, region: str) -> dict[str, str]:
    """The library reads the variables itself, and no file."""
    config = credentials.aws_profile()
    from_variables = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    in_file = config.pop("endpoint_url", "")
    if chosen := endpoint or from_variables or in_file:
        config["endpoint"] = chosen
        config["aws_endpoint_url_s3"] = chosen
    if region:
        config["region"] = region
    return config


class _Parts:
    def __init__(self, parts: Iterator[Any]) -> None:
        self._parts, self._left = parts, memoryview(b"")

    def read(self, size: int, /) -> bytes:
        left = self._left or memoryview(next(self._parts, b""))
        self._left = left[size:]
        return bytes(left[:size])


def _key(blob: Blob) -> str:
    return f"blobs/{blob.upload}/{blob.index}"
