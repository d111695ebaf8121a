"""A snapshot's folder, and its checksums. No other module spells the name of a file in it."""

import os
import re
from contextlib import suppress
from enum import Enum

import msgspec

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.linux import atomicfile, parallel
from warmpod.snapshot import checksums
from warmpod.snapshot.manifest import FORMAT, File, Manifest

_MANIFEST = "manifest.json"
_MANIFEST_SUM = "manifest.xxh128"
_SET_ASIDE = "set-aside.json"
_LAST_RESTORE = "last-restore.json"
_PINNED = "pinned"
_ARRIVAL = "arrival.json"
# What a node notes of a snapshot, and the drafts of those notes.
_NOTES = (_MANIFEST, _MANIFEST_SUM, _SET_ASIDE, _LAST_RESTORE, _PINNED, _ARRIVAL)
_NOTE = re.compile(rf"({'|'.join(map(re.escape, _NOTES))})(\.[0-9a-f]{{8}}\.draft)?")
_ANSWERS = "answers.json"
_IMAGES = "checkpoint"
_MEMORY = "memory"
_CHUNKS = "memory.chunks"
_MAP = "memory.map"
_BULKY = (f"{_IMAGES}/pages-", _CHUNKS)
_LATER = (*_BULKY, f"{_MEMORY}/")
_FILE_NAME = re.compile(rf"(({_IMAGES}|{_MEMORY})/)?\w[\w.-]{{0,127}}", re.ASCII)


class Arrival(msgspec.Struct, frozen=True):
    """The note on a snapshot that was fetched or imported."""

    # When each image reference was last seen to lead to it.
    images: dict[str, float] = {}


class _Entry:
    """An attribute of a Layout that gives the path of one name in its folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layout: "Layout | None", _: type) -> str:
        return os.path.join(layout.path, self._name) if layout else self._name


class Layout(msgspec.Struct, frozen=True):
    """The paths in one snapshot's folder."""

    path: str

    manifest = _Entry(_MANIFEST)
    manifest_sum = _Entry(_MANIFEST_SUM)
    images = _Entry(_IMAGES)
    memory = _Entry(_MEMORY)
    memory_map = _Entry(_MAP)
    gpu_map = _Entry("gpu.map")
    memory_chunks = _Entry(_CHUNKS)
    rootfs_changes = _Entry("rootfs-diff.tar")
    inputs = _Entry("inputs.msgpack")
    answers = _Entry(_ANSWERS)
    last_restore = _Entry(_LAST_RESTORE)
    set_aside = _Entry(_SET_ASIDE)
    pinned = _Entry(_PINNED)
    arrival = _Entry(_ARRIVAL)

    def pack(self, number: int) -> str:
        return f"{self.path}/{pack_name(number)}"

    def packs(self) -> list[str]:
        """Those that are complete, relative to the folder."""
        names = os.listdir(self.memory) if os.path.isdir(self.memory) else []
        return [f"{_MEMORY}/{name}" for name in names if name.isalnum()]

    def volume_changes(self, index: int) -> str:
        return os.path.join(self.path, f"volume-{index}.tar")

    @staticmethod
    def has_answers(manifest: Manifest) -> bool:
        return _ANSWERS in manifest.files

    def present(self) -> list[str]:
        """The files that a manifest lists, relative to the folder."""
        top = set(os.listdir(self.path))
        folders = {_IMAGES} | (top & {_MEMORY})
        names = [name for name in top - folders if not _NOTE.fullmatch(name)]
        inner = [f"{sub}/{name}" for sub in folders for name in os.listdir(f"{self.path}/{sub}")]
        return sorted(names + inner)

    def make_folders(self, manifest: Manifest) -> None:
        has_packs = any(name == _MAP or is_pack(name) for name in manifest.files)
        for folder in (self.images, *([self.memory] if has_packs else [])):
            os.makedirs(folder, mode=0o700, exist_ok=True)


def pack_name(number: int) -> str:
    return f"{_MEMORY}/{number:014x}"


def is_pack(name: str) -> bool:
    return name.startswith(f"{_MEMORY}/")


def is_file_name(name: str) -> bool:
    """Whether a manifest from elsewhere may list this."""
    is_taken = name in (_IMAGES, _MEMORY) or _NOTE.fullmatch(name)
    return bool(_FILE_NAME.fullmatch(name)) and not is_taken


def is_description(name: str) -> bool:
    """Whether this is one of CRIU's images that checkpointctl reads, and not memory."""
    return name.startswith(f"{_IMAGES}/") and not name.startswith(_BULKY)


class SnapshotState(Enum):
    READY = "ready"
    SET_ASIDE = "set-aside"
    DAMAGED = "damaged"
    NEWER = "newer-format"


class SetAside(msgspec.Struct, frozen=True):
    why: str


class Snapshot(msgspec.Struct, frozen=True):
    layout: Layout
    namespace: str
    container: str
    state: SnapshotState
    manifest: Manifest | None = None
    problem: str = ""

    @property
    def id(self) -> str:
        return os.path.basename(self.layout.path)

    @property
    def is_pinned(self) -> bool:
        return os.path.exists(self.layout.pinned)

    @property
    def images(self) -> dict[str, float]:
        return (atomicfile.read_if_sound(self.layout.arrival, Arrival) or Arrival()).images

    @property
    def last_used(self) -> float:
        """When it was last restored, or else when it came to be on this node."""
        for path in (self.layout.last_restore, self.layout.manifest, self.layout.path):
            with suppress(FileNotFoundError):
                return os.stat(path).st_mtime
        return 0

    def is_called(self, word: str) -> bool:
        word = word.strip().lower()
        is_its_name = self.manifest is not None and self.manifest.name == word
        return bool(word) and (is_its_name or self.id.startswith(word))


def load(path: str, namespace: str, container: str) -> Snapshot:
    layout = Layout(path)
    try:
        data = atomicfile.read_bytes(layout.manifest)
        if atomicfile.read_bytes(layout.manifest_sum) != _sum_line(data):
            raise ValueError("its checksum is wrong")
        manifest = atomicfile.decode(data, Manifest, FORMAT)
    except atomicfile.Newer as newer:
        return Snapshot(layout, namespace, container, SnapshotState.NEWER, problem=str(newer))
    except (OSError, ValueError, msgspec.DecodeError) as error:
        problem = f"{_MANIFEST} cannot be read: {printable(str(error))}"
        return Snapshot(layout, namespace, container, SnapshotState.DAMAGED, problem=problem)
    if os.path.exists(layout.set_aside):
        note = atomicfile.read_if_sound(layout.set_aside, SetAside) or SetAside("it was set aside")
        return Snapshot(layout, namespace, container, SnapshotState.SET_ASIDE, manifest, note.why)
    return Snapshot(layout, namespace, container, SnapshotState.READY, manifest)


def seal(layout: Layout, manifest: Manifest) -> Manifest:
    """Sum every file, write the manifest, and put all of it on the disk."""
    names = layout.present()
    sizes = {name: os.path.getsize(os.path.join(layout.path, name)) for name in names}
    files = {name: File(sizes[name], found) for name, found in _sums(layout, sizes).items()}
    manifest = msgspec.structs.replace(manifest, files=files)
    write_manifest(layout, encoded(manifest))
    sync(layout, names)
    return manifest


def encoded(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"


def sync(layout: Layout, names: list[str]) -> None:
    for name in (*names, _MANIFEST, _MANIFEST_SUM, *{os.path.dirname(name) for name in names}, "."):
        atomicfile.sync(os.path.join(layout.path, name))


def write_manifest(layout: Layout, data: bytes) -> None:
    atomicfile.write_bytes(layout.manifest, data)
    atomicfile.write_bytes(layout.manifest_sum, _sum_line(data))


def _sum_line(manifest: bytes) -> bytes:
    return f"{checksums.of_bytes(manifest)}\n".encode()


def verify_whole(layout: Layout, manifest: Manifest) -> None:
    verify_metadata(layout, manifest)
    _verify(layout, {n: file for n, file in manifest.files.items() if n.startswith(_LATER)})


def verify_metadata(layout: Layout, manifest: Manifest) -> None:
    """Check every size, and the content of all but the memory pages."""
    try:
        present = {name: os.path.getsize(f"{layout.path}/{name}") for name in layout.present()}
    except OSError as error:
        raise damaged(layout, f"it cannot be read: {error}") from None
    if extra := present.keys() - manifest.files.keys():
        raise damaged(layout, f"{printable(min(extra))} does not belong in it")
    for name, expected in manifest.files.items():
        if name not in present:
            raise damaged(layout, f"{name} is missing")
        if present[name] != expected.size:
            raise damaged(layout, f"{name} has {present[name]} bytes, not {expected.size}")
    _verify(layout, {n: file for n, file in manifest.files.items() if not n.startswith(_LATER)})


def verify_pages(layout: Layout, manifest: Manifest) -> None:
    """Check what `verify_metadata` leaves, except the packs, which the loader verifies."""
    _verify(layout, {n: file for n, file in manifest.files.items() if n.startswith(_BULKY)})


def verify_file(layout: Layout, manifest: Manifest, path: str) -> None:
    name = os.path.relpath(path, layout.path)
    _verify(layout, {name: manifest.files[name]})


def _verify(layout: Layout, files: dict[str, File]) -> None:
    try:
        found = _sums(layout, {name: file.size for name, file in files.items()})
    except OSError as error:
        raise damaged(layout, f"it cannot be read: {error}") from None
    for name, file in files.items():
        if found[name] != file.checksum:
            raise damaged(layout, f"{name} does not match its checksum")


def _sums(layout: Layout, sizes: dict[str, int]) -> dict[str, str]:
    def of_chunk(job: tuple[str, int]) -> bytes:
        with open(os.path.join(layout.path, job[0]), "rb", buffering=0) as file:
            return checksums.of_chunk(file.fileno(), job[1])

    jobs = [(name, offset) for name, size in sizes.items() for offset in checksums.offsets(size)]
    # One core is left for CRIU, or for the source pod.
    threads = min(8, max(1, parallel.cores() - 1))
    chunks: dict[str, list[bytes]] = {name: [] for name in sizes}
    for (name, _), chunk in zip(jobs, parallel.each(of_chunk, jobs, threads), strict=True):
        chunks[name].append(chunk)
    return {name: checksums.combine(found) for name, found in chunks.items()}


def damaged(layout: Layout, what: str) -> SnapshotError:
    name = os.path.basename(layout.path)
    return SnapshotError(Reason.SNAPSHOT_DAMAGED, f"snapshot {name} is damaged: {what}")
