"""What a node can ask the shared store for. Each has a record that points to a snapshot."""

from typing import Protocol

import msgspec

from warmpod.snapshot import fingerprint
from warmpod.snapshot.host import Host
from warmpod.snapshot.manifest import Manifest


class Hider(Protocol):
    def hide(self, text: str) -> str: ...


class Ref(msgspec.Struct, frozen=True):
    kind: str
    digest: str

    def record(self, hider: Hider) -> str:
        return f"{self.kind}-{hider.hide(self.digest)}"


def latest(portable_key: fingerprint.Key, owner: str, host: Host) -> Ref:
    about = {"key": portable_key, "owner": owner, "host": msgspec.to_builtins(host)}
    return Ref("latest", fingerprint.digest(about))


def hinted(hint: str) -> Ref:
    return Ref("hint", hint)


def named(namespace: str, name: str) -> Ref:
    return Ref("named", fingerprint.digest({"namespace": namespace, "name": name}))


def of(manifest: Manifest) -> list[Ref]:
    """The most exact comes first."""
    if manifest.is_on_demand:
        return [named(manifest.namespace, manifest.name)] if manifest.name else []
    if manifest.owner is None:
        return []
    exact = latest(manifest.portable_key, manifest.owner, manifest.host)
    return [exact, hinted(manifest.hint)] if manifest.hint else [exact]
