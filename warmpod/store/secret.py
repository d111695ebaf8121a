"""The node's secret, with which private values in fingerprints are hashed."""

import os

from warmpod.api.settings import Settings
from warmpod.linux import atomicfile

_BYTES = 32


def of_node(settings: Settings) -> bytes:
    """If it is lost, every fingerprint changes, so every workload is captured again."""
    path = os.path.join(settings.state_dir, "secret")
    if not os.path.exists(path) or os.path.getsize(path) < _BYTES:
        os.makedirs(settings.state_dir, mode=0o700, exist_ok=True)
        atomicfile.write_bytes(path, os.urandom(_BYTES), durable=True)
    return atomicfile.read_bytes(path)
