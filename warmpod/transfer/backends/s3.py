"""A store in an S3 bucket. boto3 finds the credentials."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import boto3
import urllib3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from warmpod.api.address import Address
from warmpod.transfer.backends import interface
from warmpod.transfer.backends.interface import Blob, Content, Readable, StoreStream, failing_as

_ERRORS = (BotoCoreError, ClientError, urllib3.exceptions.HTTPError, OSError)
_CONFIG = Config(
    connect_timeout=5,
    read_timeout=interface.SILENCE,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=interface.FETCH_THREADS + 2,
    # Each of these would read a blob twice. It is authenticated when it is fetched.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    s3={"payload_signing_enabled": False},
)


class S3:
    def __init__(self, address: Address, endpoint: str = "", region: str = "") -> None:
        self._address = address
        self._prefix = f"{address.path}/" if address.path else ""
        with failing_as(self, *_ERRORS, ValueError):
            # Of the two usual variables, boto3 reads only AWS_DEFAULT_REGION.
            session = boto3.Session(region_name=region or os.environ.get("AWS_REGION"))
            self._client = session.client("s3", endpoint_url=endpoint or None, config=_CONFIG)

    def __str__(self) -> str:
        return str(self._address)

    def read(self, name: str) -> bytes | None:
        if (reply := self._call("get_object", f"records/{name}", "NoSuchKey")) is None:
            return None
        with closing(reply["Body"]) as body:
            return interface.read_record(StoreStream(body, self, *_ERRORS), self)

    def write(self, name: str, data: bytes, blobs: Sequence[Blob] = ()) -> None:
        self._call("put_object", f"records/{name}", Body=data)

    def create(self, name: str, data: bytes) -> bool:
        lost = ("PreconditionFailed", "ConditionalRequestConflict")
        reply = self._call("put_object", f"records/{name}", *lost, Body=data, IfNoneMatch="*")
        return reply is not None

    def names(self, prefix: str) -> list[str]:
        return [key.removeprefix("records/") for key in self._keys(f"records/{prefix}")]

    def delete(self, name: str) -> None:
        self._call("delete_object", f"records/{name}", "NoSuchKey")

    def put_blob(self, blob: Blob, content: Content) -> None:
        self._call("put_object", _key(blob), Body=_Body(content), ContentLength=blob.size)

    def has_blob(self, blob: Blob) -> bool:
        reply = self._call("head_object", _key(blob), "404")
        return bool(reply and reply["ContentLength"] == blob.size)

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]:
        return self._opened(blob)

    def open_range(self, blob: Blob, offset: int, size: int) -> AbstractContextManager[Readable]:
        # The last range is open, so that a blob which is too long is noticed.
        last = offset + size - 1 if offset + size < blob.size else ""
        return self._opened(blob, Range=f"bytes={offset}-{last}")

    @contextmanager
    def _opened(self, blob: Blob, **arguments: str) -> Iterator[Readable]:
        reply = self._call("get_object", _key(blob), "NoSuchKey", "InvalidRange", **arguments)
        with closing(reply["Body"] if reply else io.BytesIO()) as body:
            yield StoreStream(body, self, *_ERRORS)

    def drop_blobs(self, upload: str) -> None:
        for key in self._keys(f"blobs/{upload}/"):
            self._call("delete_object", key, "NoSuchKey")

    def _keys(self, prefix: str) -> list[str]:
        with failing_as(self, *_ERRORS):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._address.place, Prefix=self._prefix + prefix
            )
            items = (item for page in pages for item in page.get("Contents", []))
            return [item["Key"].removeprefix(self._prefix) for item in items]

    def _call(self, method: str, key: str, *expected: str, **arguments: object) -> Any:
        """None if the answer is one of the `expected` errors."""
        with failing_as(self, *_ERRORS):
            try:
                call = getattr(self._client, method)
                return call(Bucket=self._address.place, Key=self._prefix + key, **arguments)
            except ClientError as error:
                if error.response.get("Error", {}).get("Code") not in expected:
                    raise
        return None


class _Body:
    """botocore goes back to the start when it sends a request again."""

    def __init__(self, content: Content) -> None:
        self.read, self._content = content.read, content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset or whence:
            raise io.UnsupportedOperation("a blob can only start over")
        self._content.rewind()
        return 0


def _key(blob: Blob) -> str:
    return f"blobs/{blob.upload}/{blob.index}"
