"""The archive that the kubelet's checkpoint API yields, laid out as checkpointctl expects."""

import os
import tarfile
from typing import Any

import msgspec

from warmpod.linux import atomicfile
from warmpod.snapshot.manifest import GpuState
from warmpod.snapshot.ondisk import Layout

FORMAT = 1
_CRIU_REPORTS = ("dump.log", "stats-dump")


class CheckpointRequest(msgspec.Struct, frozen=True):
    """What the proxy knows and the archive must say."""

    location: str
    config: dict[str, Any]
    status: dict[str, Any]
    driver: str = ""
    timeout: float = 0


class Extras(msgspec.Struct, frozen=True):
    """warmpod.json: what the standard files have no place for."""

    format: int
    gpu: GpuState
    driver: str
    scratch: tuple[str, ...]


def write(
    staged: Layout,
    request: CheckpointRequest,
    spec: dict[str, Any],
    criu_work: str,
    gpu: GpuState,
    scratch: tuple[str, ...],
) -> None:
    """The archive appears at its location whole or not at all."""
    documents = {
        "config.dump": request.config,
        "spec.dump": spec,
        "status.dump": request.status,
        "warmpod.json": Extras(FORMAT, gpu, request.driver, scratch),
    }
    for name, document in documents.items():
        atomicfile.write(os.path.join(staged.path, name), document)
    with (
        atomicfile.writing(request.location, durable=True) as file,
        tarfile.TarFile(fileobj=file, mode="w", copybufsize=1 << 20) as tar,
    ):
        for name in sorted(os.listdir(staged.path)):
            tar.add(os.path.join(staged.path, name), name)
        for name in _CRIU_REPORTS:
            tar.add(os.path.join(criu_work, name), name)
