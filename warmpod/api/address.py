"""How a shared store, an image or a cluster's public key is written."""

import ipaddress
import os
import re
from contextlib import suppress
from enum import Enum

import msgspec

_HOST = r"(?:[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"(?P<host>(?i:{_HOST}))/(?P<repository>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_BUCKET = re.compile(r"([A-Za-z0-9][\w.-]{1,254})((?:/[\w.=+-]+)*)/?", re.ASCII)
_MAX_LENGTH = 512
KEY_PREFIX = "warmpod1-"


class StoreKind(Enum):
    FOLDER = "folder"
    S3 = "s3"
    GCS = "gs"
    AZURE = "az"
    REGISTRY = "oci"


class Address(msgspec.Struct, frozen=True):
    kind: StoreKind
    # A bucket, or a registry's host.
    place: str
    # A folder, a prefix in the bucket, or a repository.
    path: str

    def __str__(self) -> str:
        if self.kind is StoreKind.FOLDER:
            return self.path
        return f"{self.kind.value}://{self.place}/{self.path}".rstrip("/")


class ImageRef(msgspec.Struct, frozen=True):
    address: Address
    # A tag or a digest.
    version: str

    def __str__(self) -> str:
        mark = "@" if ":" in self.version else ":"
        return f"{self.address.place}/{self.address.path}{mark}{self.version}"


def store(text: str) -> Address:
    """Parse the address of a shared store. Raises ValueError."""
    scheme, marker, rest = text.strip().partition("://")
    scheme, rest = (scheme.lower(), rest) if marker else ("file", scheme)
    if len(rest) <= _MAX_LENGTH and rest.isprintable():
        if scheme == "file" and rest.startswith("/") and os.path.normpath(rest).strip("/"):
            return Address(StoreKind.FOLDER, "", os.path.normpath(rest))
        if scheme in ("s3", "gs", "az") and (match := _BUCKET.fullmatch(rest)):
            return Address(StoreKind(scheme), match[1], match[2].strip("/"))
        match = _IMAGE.fullmatch(rest.rstrip("/"))
        if scheme == "oci" and match and not match["tag"] and not match["digest"]:
            return Address(StoreKind.REGISTRY, match["host"].lower(), match["repository"])
    raise ValueError(text)


def public_key(text: str) -> str:
    """Raises ValueError."""
    if not re.fullmatch(rf"{KEY_PREFIX}[\w-]{{85}}[AQgw]", key := text.strip(), re.ASCII):
        raise ValueError(text)
    return key


def is_allowed(image_ref: ImageRef, registries: tuple[str, ...], shared: str) -> bool:
    """Whether a namespace may have the node call that registry, with the node's credentials."""
    host = image_ref.address.place
    listed = {entry.removeprefix("http://") for entry in registries}
    return host in listed or shared.startswith(f"oci://{host}/")


def is_image(text: str) -> bool:
    """Whether the text is an image reference, and not a snapshot's id or name."""
    return "/" in text


def image(text: str) -> ImageRef:
    """Parse an image reference, which must name its registry. Raises ValueError."""
    bare = text.strip().removeprefix("oci://").removeprefix("docker://")
    match = _IMAGE.fullmatch(bare) if len(bare) <= _MAX_LENGTH else None
    if not match or not (set(match["host"]) & set(".:") or match["host"] == "localhost"):
        raise ValueError(text)
    address = Address(StoreKind.REGISTRY, match["host"].lower(), match["repository"])
    return ImageRef(address, match["digest"] or match["tag"] or "latest")


def registry(text: str) -> str:
    """Parse a registry's host, which follows http:// if it has no TLS. Raises ValueError."""
    entry = text.strip().lower().removeprefix("https://").rstrip("/")
    if not re.fullmatch(rf"(http://)?{_HOST}", entry):
        raise ValueError(text)
    return entry


def has_tls(host: str, registries: tuple[str, ...]) -> bool:
    """As for containerd, a registry on loopback has none."""
    name = re.sub(r":[0-9]+$", "", host).strip("[]")
    with suppress(ValueError):
        if name == "localhost" or ipaddress.ip_address(name).is_loopback:
            return False
    return f"http://{host}" not in registries
