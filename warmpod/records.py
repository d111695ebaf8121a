"""Write small files so that a reader sees all of one or none of it."""

import os
from contextlib import suppress
from typing import TypeVar

import msgspec

T = TypeVar("T")


def write_bytes(path: str, data: bytes, mode: int = 0o600, *, durable: bool = False) -> None:
    draft = f"{path}.{os.urandom(4).hex()}.draft"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError:
        with suppress(FileNotFoundError):
            os.unlink(draft)
        raise


def write(path: str, record: object) -> None:
    write_bytes(path, msgspec.json.encode(record))


def read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def read_text(path: str) -> str:
    return os.fsdecode(read_bytes(path))


def read(path: str, kind: type[T]) -> T:
    return msgspec.json.decode(read_bytes(path), type=kind)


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
