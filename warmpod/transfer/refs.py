"""What a node can ask the shared store for. Each has a record that points to a snapshot."""

import msgspec

from warmpod.snapshot import fingerprint, tolerances
from warmpod.snapshot.host import Host
from warmpod.snapshot.manifest import Manifest, Tolerances


class Ref(msgspec.Struct, frozen=True):
    kind: str
    digest: str


def latest(portable_key: fingerprint.Key, owner: str, host: Host) -> Ref:
    about = {"key": portable_key, "owner": owner, "host": msgspec.to_builtins(host)}
    return Ref("latest", fingerprint.digest(about))


def similar(portable_key: fingerprint.Key, owner: str, host: Host) -> Ref:
    """For a pod that differs from the source pod only where the snapshot may have leeway."""
    return Ref("similar", latest(tolerances.rigid(portable_key), owner, host).digest)


def hinted(hint: str) -> Ref:
    return Ref("hint", hint)


def named(namespace: str, name: str) -> Ref:
    return Ref("named", fingerprint.digest({"namespace": namespace, "name": name}))


def of(manifest: Manifest) -> list[Ref]:
    """The refs that should point to a snapshot, the most exact first."""
    if manifest.is_on_demand:
        return [named(manifest.namespace, manifest.name)] if manifest.name else []
    if manifest.owner is None:
        return []
    about = manifest.portable_key, manifest.owner, manifest.host
    found = [latest(*about), *([similar(*about)] if manifest.leeway != Tolerances() else [])]
    return [*found, hinted(manifest.hint)] if manifest.hint else found
