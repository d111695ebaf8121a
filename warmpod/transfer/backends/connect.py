"""Open a store. Each kind's library takes a while to load, so it is imported on demand."""

import importlib

from warmpod.api import address
from warmpod.api.address import Address, StoreKind
from warmpod.api.errors import WarmpodError
from warmpod.api.settings import Settings
from warmpod.transfer.backends import credentials, mirrors
from warmpod.transfer.backends.folder import FolderStore
from warmpod.transfer.backends.interface import Remote


def load_library(where: Address) -> None:
    """Import the backend early, so that its load time does not count against store.timeout."""
    names = {StoreKind.REGISTRY: "registry", StoreKind.FOLDER: "folder"}
    importlib.import_module(f"warmpod.transfer.backends.{names.get(where.kind, 'buckets')}")


def to(where: Address, settings: Settings) -> Remote:
    credentials.load()
    if where.kind in (StoreKind.S3, StoreKind.GCS, StoreKind.AZURE):
        from warmpod.transfer.backends.buckets import Bucket

        return Bucket(where, settings.store.endpoint, settings.store.region)
    if where.kind is StoreKind.REGISTRY:
        from warmpod.transfer.backends.registry import Registry

        pid = mirrors.containerd_pid(settings.containerd)
        found = mirrors.of(where.place, mirrors.config_of(pid, settings.containerd))
        has_tls = address.has_tls(where.place, settings.store.registries)
        return Registry(where, has_tls, mirrors.proxies(pid), found)
    return FolderStore(where.path)


def to_shared(settings: Settings) -> Remote:
    if not settings.store.shared:
        raise WarmpodError("This node has no shared store", "Set store.shared in its config.")
    return to(address.store(settings.store.shared), settings)
