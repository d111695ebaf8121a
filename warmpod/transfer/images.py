"""Snapshots as OCI images: the descriptor is the config, and the blobs are the layers."""

from warmpod.api.address import ImageRef
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.snapshot.ondisk import Snapshot
from warmpod.transfer import artifact, crypto, push, signing
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.backends import connect
from warmpod.transfer.backends.interface import BlobSource
from warmpod.transfer.crypto import EncryptionKey
from warmpod.transfer.resumable import OnProgress


def publish(
    settings: Settings, found: Snapshot, image: ImageRef, key: EncryptionKey, progress: OnProgress
) -> Artifact:
    remote = connect.to(image.address, settings)
    return push.run(settings, remote, image.version, found, lambda a: a.protected(key), progress)


def look_up(
    settings: Settings, image: ImageRef, manual: bool = False
) -> tuple[BlobSource, Artifact]:
    keys, (remote, data) = crypto.load(settings.security.key_file), read(settings, image)
    if signing.is_signed(data):
        detail = f"image {image} is a promotion, which only `warmpod promote {image}` takes"
        raise SnapshotError(Reason.SNAPSHOT_UNUSABLE, detail)
    return remote, artifact.decode(keys, data, f"image {image}", manual)


def read(settings: Settings, image: ImageRef) -> tuple[BlobSource, bytes]:
    remote = connect.to(image.address, settings)
    if (data := remote.read(image.version)) is None:
        raise SnapshotError(Reason.NO_SNAPSHOT, f"there is no image {image}")
    return remote, data
