"""Give a snapshot to another namespace, in this cluster or by way of a registry."""

import hashlib
import os
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

import msgspec

from warmpod.api.address import ImageRef
from warmpod.api.errors import WarmpodError, first_few, printable, quoted
from warmpod.api.settings import Settings
from warmpod.kube import facts
from warmpod.kube.api import Api, ApiError
from warmpod.kube.objects import Needs, PromotionTarget
from warmpod.linux import atomicfile
from warmpod.snapshot import fingerprint, ondisk, tolerances
from warmpod.snapshot.manifest import Manifest, NamespaceBindings
from warmpod.snapshot.ondisk import Arrival, Snapshot
from warmpod.store import secret
from warmpod.store.local import NAME, Store
from warmpod.transfer import artifact, crypto, images, pull, push, signing
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.backends import connect
from warmpod.transfer.backends.interface import BlobSource
from warmpod.transfer.resumable import OnProgress
from warmpod.transfer.shared import SharedStore

replace = msgspec.structs.replace


class Source(NamedTuple):
    """A snapshot on this node, or a promotion in a registry whose signature is good."""

    id: str
    manifest: Manifest
    place: Snapshot | tuple[BlobSource, Artifact]


def on_node(found: Snapshot) -> Source:
    push.require_ready(found)
    assert found.manifest
    return Source(found.id, found.manifest, found)


def in_registry(settings: Settings, image: ImageRef, namespace: str) -> Source:
    keys, what = crypto.load(settings.security.key_file), f"image {image}"
    remote, data = images.read(settings, image)
    body = signing.verify(keys, settings.security.trusted_keys, namespace, data, what)
    found = artifact.validated(body, what)
    return Source(found.descriptor.id, found.manifest, (remote, found))


def needs(source: Source, namespace: str) -> Needs:
    """Raises WarmpodError if the snapshot can never fit a pod of that namespace."""
    manifest, refusal = source.manifest, f"Snapshot {source.id} cannot be promoted"
    if not NAME.fullmatch(namespace):
        raise WarmpodError(f"{quoted(namespace)} is not a namespace's name")
    if manifest.save:
        raise WarmpodError(f"{refusal}: it is a save, which only its own workload may get")
    if (ties := manifest.ties) is None:
        raise WarmpodError(
            f"{refusal}: it has no record of the Secrets that it holds",
            "An earlier release captured it, or a node without an API server. Capture it again.",
        )
    if ties.tokens:
        raise WarmpodError(
            f"{refusal}: its process {'may have ' * manifest.is_on_demand}read the token"
            f" {_some(ties.tokens)}, which namespace {quoted(namespace)} does not hold",
            "Read the token after the restore, or set automountServiceAccountToken: false.",
        )
    if ties.namespace and namespace != manifest.namespace:
        raise WarmpodError(
            f"{refusal}: its process knows its namespace from {_some(ties.namespace)}",
            "If that does not matter, list it in warmpod.io/ignore-env or warmpod.io/ignore-paths.",
        )
    if unknown := [key.partition("/")[0] for key, value in ties.secrets.items() if not value]:
        raise WarmpodError(
            f"{refusal}: its node could not read the Secret {_some(unknown)}", "Capture it again."
        )
    names = sorted({key.partition("/")[0] for key in ties.secrets})
    return Needs(source.id, manifest.key.get(fingerprint.ACCOUNT, ""), tuple(names))


def accept(
    settings: Settings,
    source: Source,
    namespace: str,
    target: PromotionTarget,
    progress: OnProgress,
) -> Snapshot:
    """Store the snapshot as one of that namespace, on this node and in the shared store."""
    manifest = _rekeyed(settings, source, namespace, target)
    data = ondisk.encoded(manifest)
    if isinstance(source.place, Snapshot):
        made = _linked(settings, source.place, manifest, data)
    else:
        remote, found = source.place
        # The same for each try, so that an interrupted fetch resumes.
        name = hashlib.sha256(f"{found.descriptor.upload} {target.owner}".encode()).hexdigest()[:12]
        descriptor = replace(found.descriptor, id=name, manifest=data)
        renamed = replace(found, descriptor=descriptor, manifest=manifest)
        made = pull.run(settings, remote, renamed, progress, manual=True)
    if settings.store.shared:
        SharedStore(settings).publish(made, progress)
    return made


def send(
    settings: Settings,
    source: Source,
    namespace: str,
    image: ImageRef,
    recipient: str,
    progress: OnProgress,
) -> Artifact:
    """Without a recipient, it is signed and not encrypted."""
    if not isinstance(found := source.place, Snapshot):
        raise WarmpodError("Only a snapshot on a node can be signed")
    needs(source, namespace)
    key = crypto.require(settings.security.key_file)[0]
    settings = settings.changed(security_encrypt=bool(recipient))

    def signed(sent: Artifact) -> bytes:
        return signing.sign(key, namespace, recipient, msgspec.msgpack.encode(sent.descriptor))

    return push.run(
        settings, connect.to(image.address, settings), image.version, found, signed, progress
    )


def _rekeyed(
    settings: Settings, source: Source, namespace: str, target: PromotionTarget
) -> Manifest:
    needs(source, namespace)
    manifest, ties = source.manifest, source.manifest.ties or NamespaceBindings()
    for key, value in ties.secrets.items():
        if (held := target.secrets.get(key)) != facts.proof(source.id, value):
            name, _, entry = key.partition("/")
            raise WarmpodError(
                f"Snapshot {source.id} cannot be promoted: it holds the key {quoted(entry)} of the"
                f" Secret {quoted(name)}, which namespace {quoted(namespace)}"
                f" {'has with another value' if held else 'does not have'}",
                "Give both namespaces the same Secret, or load it after the restore.",
            )
    ties, api = replace(ties, cluster="", namespace_uid=""), Api(settings)
    try:
        ties = replace(ties, cluster=facts.cluster(api.get))
        ties = replace(ties, namespace_uid=facts.namespace_uid(api.get, namespace))
    except ApiError as error:
        if api.kubeconfig and error.code != HTTPStatus.FORBIDDEN:
            raise WarmpodError(
                f"The node cannot tie the copy to {quoted(namespace)}: {printable(str(error))}",
                "Check that the API server answers the node, and try again.",
            ) from None
    fields = {"namespace": namespace, fingerprint.ACCOUNT: target.service_account}
    return replace(
        manifest,
        created=time.time(),
        promoted_from=f"{manifest.namespace}/{source.id}",
        key=manifest.key | fields,
        portable_key=manifest.portable_key | fields,
        owner=target.owner,
        hint="",
        ties=ties,
        leeway=replace(manifest.leeway, unread=ties.unread),
    )


def _linked(settings: Settings, found: Snapshot, manifest: Manifest, data: bytes) -> Snapshot:
    store = Store(settings.store_dir)
    with push.checked(found), store.staging() as staged:
        staged.make_folders(manifest)
        for name in manifest.files:
            os.link(os.path.join(found.layout.path, name), os.path.join(staged.path, name))
        atomicfile.write(staged.arrival, Arrival())
        ondisk.write_manifest(staged, data)
        ondisk.sync(staged, list(manifest.files))
        workload = tolerances.folder(manifest, secret.of_node(settings))
        return store.admit(staged, manifest, workload, is_fresh=True)


def _some(names: Sequence[str]) -> str:
    return first_few([quoted(name) for name in names], 3)
