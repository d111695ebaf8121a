"""What has happened to each pod on this node since it booted, for `warmpod explain`."""

import os
from contextlib import suppress

import msgspec

from warmpod.api.events import RECURRING, Outcome
from warmpod.api.settings import Settings
from warmpod.lifecycle.plan import Pod
from warmpod.linux import atomicfile
from warmpod.snapshot import checksums

FORMAT = 1
MAX_PODS = 1000
MAX_ENTRIES = 20


class HistoryEntry(msgspec.Struct, frozen=True):
    time: float
    # Empty where it concerns the whole pod.
    container: str
    outcome: Outcome


class History(msgspec.Struct, frozen=True):
    uid: str
    entries: tuple[HistoryEntry, ...]
    format: int = FORMAT


def _path(settings: Settings, pod: str) -> str:
    # A namespace and a pod's name together can be longer than a file's name may be.
    return os.path.join(settings.run_dir, "history", checksums.of_bytes(os.fsencode(pod)))


def read(settings: Settings, pod: str) -> History | None:
    """`pod` is NAMESPACE/NAME."""
    return atomicfile.read_if_sound(_path(settings, pod), History)


def of(settings: Settings, pod: Pod) -> tuple[HistoryEntry, ...]:
    """Without that of an earlier pod of the same name."""
    found = read(settings, str(pod))
    return found.entries if found and found.uid == pod.uid else ()


def add(settings: Settings, pod: Pod, entry: HistoryEntry) -> bool:
    """False if it is there already."""
    path, earlier = _path(settings, str(pod)), of(settings, pod)
    if any((old.time, old.container) == (entry.time, entry.container) for old in earlier):
        return False
    if (event := entry.outcome.event) in RECURRING:
        # Only the latest is kept, so that they do not push out how the pod started.
        same = event, entry.container
        earlier = tuple(old for old in earlier if (old.outcome.event, old.container) != same)
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    atomicfile.write(path, History(pod.uid, (*earlier, entry)[-MAX_ENTRIES:]))
    if not earlier and len(files := list(os.scandir(os.path.dirname(path)))) > MAX_PODS:
        for old in sorted(files, key=lambda file: file.stat().st_mtime)[: MAX_PODS // 10]:
            with suppress(FileNotFoundError):
                os.unlink(old)
    return True
