"""Checks of where snapshots are kept."""

import os
import tempfile
import time

from warmpod.api.errors import SnapshotError, WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.api.units import format_size, parse_size, split_quantity
from warmpod.cri_proxy.status import disk_use
from warmpod.installer import kubelet_config
from warmpod.installer.doctor.findings import Concern
from warmpod.linux.command_line import CommandLine
from warmpod.transfer import crypto, selftest

_BLOCK, _BLOCKS = 4 << 20, 32
_SLOW = 100 << 20
_DEFAULT_EVICTION = {"nodefs.available": "10%", "imagefs.available": "15%"}


def disk(settings: Settings) -> str:
    folder, use = disk_use.nearest_folder(settings.state_dir), disk_use.measure(settings)
    if os.statvfs(folder).f_flag & (os.ST_NOEXEC | os.ST_RDONLY):
        raise WarmpodError(
            f"{printable(folder)} is mounted noexec or read-only",
            "Set state_dir to a folder on another filesystem.",
        )
    free = f"{format_size(use.free_bytes)} free"
    if use.free_bytes < use.min_free_bytes + _BLOCK * _BLOCKS:
        raise WarmpodError(
            f"{free}, and {format_size(use.min_free_bytes)} must stay free, so nothing is captured",
            "Make room, move state_dir, or lower store.min_free.",
        )
    written, read = _rates(folder)
    seen = f"{free}; writes {format_size(written)}/s, reads {format_size(read)}/s"
    if read < _SLOW:
        raise Concern(seen, "A restore is no faster than that. Put state_dir on local NVMe.")
    return seen


def _rates(folder: str) -> tuple[float, float]:
    block = os.urandom(_BLOCK)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        began = time.perf_counter()
        for _ in range(_BLOCKS):
            file.write(block)
        os.fsync(file.fileno())
        written = time.perf_counter()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for index in range(_BLOCKS):
            os.pread(file.fileno(), _BLOCK, index * _BLOCK)
        read = time.perf_counter()
    return _BLOCK * _BLOCKS / (written - began), _BLOCK * _BLOCKS / (read - written)


def shared(settings: Settings) -> str:
    try:
        crypto.require(settings.security.key_file)
        rate, undeletable = selftest.measure(settings)
    except SnapshotError as failure:
        # Its own advice would be to run the doctor.
        fix = "Check store.shared, the cluster key, and this node's credentials for the store."
        raise WarmpodError(failure.detail, fix) from None
    if undeletable:
        seen = f"can be written, but nothing can be removed from it: {undeletable}"
        raise Concern(seen, "Allow deletion. Until then, `rm` and retention leave its snapshots.")
    return f"can be written; one stream reads {format_size(rate)}/s"


def floor(settings: Settings, kubelet: CommandLine) -> str:
    use = disk_use.measure(settings)
    limit = eviction_threshold(kubelet, use.capacity_bytes)
    seen = (
        f"captures stop at {format_size(use.min_free_bytes)} free,"
        f" and evictions start at {format_size(limit)}"
    )
    if limit and use.min_free_bytes <= limit:
        fix = "Raise store.min_free above that, unless state_dir has a disk of its own."
        raise Concern(seen, fix)
    return seen


def eviction_threshold(kubelet: CommandLine, capacity: int) -> int:
    """The most free space at which the kubelet may evict pods, were they on this disk."""
    given, values = kubelet_config.configured(kubelet), []
    for kind, default in (("hard", _DEFAULT_EVICTION), ("soft", {})):
        signals = given.get(f"eviction{kind.title()}", default) or {}
        if (flag := kubelet.flag(f"--eviction-{kind}")) is not None:
            signals = dict(part.strip().partition("<")[::2] for part in flag.split(","))
        values += [str(value) for name, value in signals.items() if name.endswith("fs.available")]
    try:
        return max((_bytes(value, capacity) for value in values), default=0)
    except ValueError as error:
        raise Concern(
            f"the kubelet's eviction threshold {printable(str(error))} is not understood",
            "Check by hand that store.min_free is above it.",
        ) from None


def _bytes(value: str, capacity: int) -> int:
    number, unit = split_quantity(value)
    # To the kubelet, 100% means never.
    return int(capacity * (number % 100) / 100) if unit == "%" else parse_size(value)
