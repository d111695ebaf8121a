"""The snapshots that were captured here and have yet to reach the shared store."""

import os

import msgspec

from warmpod.api.settings import Settings
from warmpod.lifecycle.plan import Pod
from warmpod.linux import atomicfile
from warmpod.store.local import Store

FORMAT = 1


class OutboxEntry(msgspec.Struct, frozen=True):
    path: str
    # The source pod, which gets the event about the upload.
    pod: Pod
    container: str
    format: int = FORMAT

    @property
    def id(self) -> str:
        return os.path.basename(self.path)


def add(settings: Settings, entry: OutboxEntry) -> None:
    atomicfile.write(os.path.join(_folder(settings), entry.id), entry)


def remove(settings: Settings, entry: OutboxEntry) -> None:
    atomicfile.remove(os.path.join(_folder(settings), entry.id))


def entries(settings: Settings) -> list[OutboxEntry]:
    found = (
        atomicfile.read_if_sound(file.path, OutboxEntry) for file in os.scandir(_folder(settings))
    )
    return [entry for entry in found if entry and entry.format <= FORMAT]


def _folder(settings: Settings) -> str:
    return Store(settings.store_dir).own_folder("outbox")
