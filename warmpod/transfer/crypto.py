"""The cluster's keys, which encrypt and authenticate each record that leaves a node."""

import base64
import hashlib
import hmac
import os
from collections.abc import Sequence

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from warmpod.api.errors import SnapshotError, printable, quoted
from warmpod.api.events import Reason
from warmpod.linux import atomicfile

FORMAT = 1
KEY_BYTES = 32
NONCE_BYTES = 12
MAX_KEYS = 8
_MAX_FILE = 1 << 16
_HEADING = "# warmpod's cluster keys. The first is used for writing, and all for reading."


class EncryptionKey:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.id = self.for_purpose("id")[:4].hex()

    def for_purpose(self, purpose: str) -> bytes:
        return HKDF(SHA256(), KEY_BYTES, None, f"warmpod {purpose}".encode()).derive(self.secret)

    def keyed_hash(self, text: str) -> str:
        """A keyed hash, so that a listing of the store reveals no names."""
        return hmac.new(self.for_purpose("names"), text.encode(), "sha256").hexdigest()[:32]


EncryptionKeys = Sequence[EncryptionKey]


class _Envelope(msgspec.Struct, frozen=True):
    format: int
    key: str
    # Empty if the body is not encrypted. There is an HMAC then.
    nonce: bytes
    body: bytes
    hmac: bytes
    # Lets a node without the key detect damage.
    sha256: bytes


def load(path: str) -> list[EncryptionKey]:
    """Empty if there is no such file."""
    try:
        with open(path, "rb") as file:
            mode, text = os.fstat(file.fileno()).st_mode, file.read(_MAX_FILE)
    except FileNotFoundError:
        return []
    if mode & 0o077:
        raise _unusable(path, "others can read or write it; run chmod 600 on it")
    keys = []
    for number, line in enumerate(text.decode("utf-8-sig", "replace").splitlines(), start=1):
        if word := line.partition("#")[0].strip():
            try:
                secret = base64.b64decode(word, validate=True)
            except ValueError:
                secret = b""
            if len(secret) != KEY_BYTES:
                raise _unusable(path, f"line {number} is not {KEY_BYTES} bytes in base64")
            keys.append(EncryptionKey(secret))
    if len(keys) > MAX_KEYS:
        raise _unusable(path, f"it has more than {MAX_KEYS} keys; use `warmpod key retire`")
    return keys


def require(path: str) -> list[EncryptionKey]:
    if not (keys := load(path)):
        raise _unusable(
            path, "there is no key; run `warmpod key new` once, and copy it to all nodes"
        )
    return keys


def save(path: str, keys: EncryptionKeys) -> None:
    lines = [f"{base64.b64encode(key.secret).decode()}  # {key.id}" for key in keys]
    # The file may be a link, as those of a mounted Secret are.
    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    atomicfile.write_bytes(path, "\n".join([_HEADING, *lines, ""]).encode(), durable=True)
    atomicfile.sync(os.path.dirname(path))


def new() -> EncryptionKey:
    return EncryptionKey(os.urandom(KEY_BYTES))


def protect(key: EncryptionKey, purpose: str, data: bytes, encrypt: bool) -> bytes:
    """The result is bound to `purpose`, so that one record cannot replace another."""
    nonce, tag = b"", b""
    if encrypt:
        nonce = os.urandom(NONCE_BYTES)
        data = AESGCM(key.for_purpose("records")).encrypt(nonce, data, purpose.encode())
    else:
        tag = _hmac(key, purpose, data)
    digest = hashlib.sha256(data).digest()
    return msgspec.json.encode(_Envelope(FORMAT, key.id, nonce, data, tag, digest))


def unprotect(
    keys: EncryptionKeys, purpose: str, data: bytes, what: str, manual: bool = False
) -> tuple[bytes, bool]:
    """The content, and whether it is authentic. `manual` admits plain data of an unknown key."""
    try:
        envelope = atomicfile.decode(data, _Envelope, FORMAT)
    except atomicfile.Newer as error:
        raise newer(what, error) from None
    except (ValueError, RecursionError):
        raise damaged(what, "its envelope cannot be read") from None
    if envelope.format != FORMAT or hashlib.sha256(envelope.body).digest() != envelope.sha256:
        raise damaged(what, "it does not match its checksum")
    if (key := next((key for key in keys if key.id == envelope.key), None)) is None:
        if manual and not envelope.nonce:
            return envelope.body, False
        detail = f"{what} was written with key {quoted(envelope.key[:16])}, which this node lacks"
        raise SnapshotError(Reason.SNAPSHOT_UNTRUSTED, detail)
    try:
        if envelope.nonce:
            cipher = AESGCM(key.for_purpose("records"))
            return cipher.decrypt(envelope.nonce, envelope.body, purpose.encode()), True
        if hmac.compare_digest(envelope.hmac, _hmac(key, purpose, envelope.body)):
            return envelope.body, True
    except (InvalidTag, ValueError):
        pass
    raise SnapshotError(Reason.SNAPSHOT_UNTRUSTED, f"{what} was altered after it was written")


def damaged(what: str, how: str) -> SnapshotError:
    return SnapshotError(Reason.SNAPSHOT_DAMAGED, f"{what} is damaged: {how}")


def newer(what: str, error: atomicfile.Newer) -> SnapshotError:
    return SnapshotError(Reason.SNAPSHOT_UNUSABLE, f"{what} is not used: {error}")


def _hmac(key: EncryptionKey, purpose: str, data: bytes) -> bytes:
    return hmac.digest(key.for_purpose("tags"), f"{purpose}\0".encode() + data, "sha256")


def _unusable(path: str, why: str) -> SnapshotError:
    return SnapshotError(Reason.NODE_NOT_SET_UP, f"{printable(path)}: {why}")
