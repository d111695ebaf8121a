"""Sign a record for another cluster, and encrypt it so that only that cluster can read it.

Both key pairs are derived from a cluster key, so a cluster has no second secret to keep.
"""

import base64
import hashlib
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from warmpod.api import address
from warmpod.api.errors import SnapshotError, WarmpodError, quoted
from warmpod.api.events import Reason
from warmpod.linux import atomicfile
from warmpod.transfer import crypto
from warmpod.transfer.crypto import EncryptionKey, EncryptionKeys

FORMAT = 2
_HALF = 32
_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class _Statement(msgspec.Struct, frozen=True):
    namespace: str
    # Empty if the body is not encrypted.
    recipient: str
    body: bytes
    # Only in format 1.
    ephemeral: bytes = b""


class _Signed(msgspec.Struct, frozen=True):
    format: int
    signer: str
    statement: bytes
    signature: bytes


def public_key(key: EncryptionKey) -> str:
    halves = (pair(key).public_key().public_bytes_raw() for pair in (_signing, _agreeing))
    return address.KEY_PREFIX + base64.urlsafe_b64encode(b"".join(halves)).decode().rstrip("=")


def is_signed(data: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(msgspec.json.decode(data, type=_Signed))
    return False


def sign(key: EncryptionKey, namespace: str, recipient: str, body: bytes) -> bytes:
    if recipient:
        theirs = X25519PublicKey.from_public_bytes(_raw(recipient)[_HALF:])
        body = _HPKE.encrypt(body, theirs, info=_context(FORMAT, public_key(key)))
    statement = msgspec.msgpack.encode(_Statement(namespace, recipient, body))
    signature = _signing(key).sign(_context(FORMAT) + statement)
    return msgspec.json.encode(_Signed(FORMAT, public_key(key), statement, signature))


def verify(
    keys: EncryptionKeys, trusted: Sequence[str], namespace: str, data: bytes, what: str
) -> bytes:
    """The body. Nothing of it is parsed before the signature has been checked."""
    try:
        signed = atomicfile.decode(data, _Signed, FORMAT)
    except atomicfile.Newer as error:
        raise crypto.newer(what, error) from None
    except (ValueError, RecursionError):
        raise WarmpodError(
            f"{what} is not a signed promotion", "Make one with `warmpod promote --image`."
        ) from None
    own = {public_key(key): key for key in keys}
    if signed.signer not in (*trusted, *own):
        raise WarmpodError(
            f"{what} is signed with the key {quoted(signed.signer)}, which is not trusted",
            "If that is what `warmpod key public` prints in the cluster that you trust, add it to"
            " security.trusted_keys.",
        )
    try:
        signer = Ed25519PublicKey.from_public_bytes(_raw(signed.signer)[:_HALF])
        signer.verify(signed.signature, _context(signed.format) + signed.statement)
        said = msgspec.msgpack.decode(signed.statement, type=_Statement)
        if said.namespace != namespace:
            detail = f"{what} was signed for namespace {quoted(said.namespace)}"
            raise WarmpodError(detail, "Give that namespace, or promote the snapshot again.")
        if not said.recipient:
            return said.body
        if said.recipient not in own:
            raise WarmpodError(
                f"{what} is encrypted for the key {quoted(said.recipient)}, which this node lacks",
                "Promote it again, with --recipient as `warmpod key public` prints it here.",
            )
        private, context = _agreeing(own[said.recipient]), _context(signed.format, signed.signer)
        if signed.format == 1:
            return _decrypt_format_1(said, private, context)
        return _HPKE.decrypt(said.body, private, info=context)
    except (InvalidSignature, InvalidTag, ValueError):
        detail = f"{what} does not match its signature, so it was forged or altered"
        raise SnapshotError(Reason.SNAPSHOT_UNTRUSTED, detail) from None


def _signing(key: EncryptionKey) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(key.for_purpose("signing"))


def _agreeing(key: EncryptionKey) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(key.for_purpose("receiving"))


def _raw(public: str) -> bytes:
    return base64.urlsafe_b64decode(public.removeprefix(address.KEY_PREFIX) + "==")


def _decrypt_format_1(said: _Statement, private: X25519PrivateKey, context: bytes) -> bytes:
    shared = private.exchange(X25519PublicKey.from_public_bytes(said.ephemeral))
    parties = hashlib.sha256(said.ephemeral + said.recipient.encode()).hexdigest()
    cipher = AESGCM(EncryptionKey(shared).for_purpose(f"promotion {parties}"))
    return cipher.decrypt(bytes(crypto.NONCE_BYTES), said.body, context)


def _context(version: int, signer: str = "") -> bytes:
    return f"warmpod promotion {version} {signer}\0".encode()
