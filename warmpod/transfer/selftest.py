"""Checks that the shared store supports what a node needs, and measures its speed."""

import hashlib
import io
import os
import time
from typing import NamedTuple

from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.transfer.backends import interface
from warmpod.transfer.backends.interface import Blob
from warmpod.transfer.shared import SharedStore

_SIZE = 32 << 20


class _Sample(io.BytesIO):
    def rewind(self) -> None:
        self.seek(0)

    def sha256(self) -> str:
        return hashlib.sha256(self.getbuffer()).hexdigest()


class Measured(NamedTuple):
    # Bytes a second of one stream from the store.
    rate: float
    # Why nothing can be deleted there, if that is so.
    undeletable: str


def measure(settings: Settings) -> Measured:
    """Raises WarmpodError."""
    shared, sample = SharedStore(settings), _Sample(os.urandom(_SIZE))
    remote, blob = shared.remote, Blob(os.urandom(8).hex(), 0, _SIZE, sample.sha256())
    name = f"probe-{time.time():.0f}-{blob.upload}"
    try:
        remote.put_blob(blob, sample)
        is_exclusive = remote.create(name, b"1") and not remote.create(name, b"2")
        if not is_exclusive or name not in remote.names(name):
            raise interface.unavailable(remote, "it wrote over a record, or does not list one")
        started = time.monotonic()
        with remote.open_blob(blob) as stream:
            data = interface.read_up_to(stream, _SIZE)
        seconds = time.monotonic() - started
    finally:
        undeletable = _delete(remote, name, blob)
    if data != sample.getvalue():
        raise interface.unavailable(remote, "it gave back other bytes than it was sent")
    return Measured(_SIZE / seconds, undeletable)


def _delete(remote: interface.Remote, name: str, blob: Blob) -> str:
    try:
        remote.drop_blobs(blob.upload)
        remote.delete(name)
        return "a record is still there after its deletion" if remote.read(name) else ""
    except SnapshotError as failure:
        return failure.detail
