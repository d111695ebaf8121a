"""Write files so that a reader sees all of one or none of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeVar

import msgspec

T = TypeVar("T")


@contextmanager
def writing(path: str, mode: int = 0o600, *, durable: bool = False) -> Iterator[BinaryIO]:
    draft = f"{path}.{os.urandom(4).hex()}.draft"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise


def write_bytes(path: str, data: bytes, mode: int = 0o600, *, durable: bool = False) -> None:
    with writing(path, mode, durable=durable) as file:
        file.write(data)


def write(path: str, record: object) -> None:
    write_bytes(path, msgspec.json.encode(record))


def read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def read_text(path: str) -> str:
    return os.fsdecode(read_bytes(path))


def read(path: str, kind: type[T]) -> T:
    return msgspec.json.decode(read_bytes(path), type=kind)


class Newer(Exception):
    """A record that only a later release can read."""


class _Versioned(msgspec.Struct):
    format: int


def decode(data: bytes, kind: type[T], newest: int) -> T:
    """Decode a record that has a `format` field. Raises Newer or ValueError."""
    if (version := msgspec.json.decode(data, type=_Versioned).format) > newest:
        raise Newer(f"it has format {version}, from a newer release of warmpod")
    return msgspec.json.decode(data, type=kind)


def read_if_sound(path: str, kind: type[T]) -> T | None:
    try:
        return read(path, kind)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
