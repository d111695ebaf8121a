"""The snapshot format. No other module spells a name of it; docs/format.md describes it."""

import os
from enum import Enum

import msgspec

from warmpod import checksums, parallel, records
from warmpod.errors import Refusal, printable
from warmpod.host import Gpu, Host
from warmpod.reasons import Reason

FORMAT = 2
_MANIFEST = "manifest.json"
_MANIFEST_SUM = "manifest.xxh128"
_SET_ASIDE = "set-aside.json"
_LAST_RESTORE = "last-restore.json"
_IMAGES = "checkpoint"
_MEMORY = "memory"
_CHUNKS = "memory.chunks"
_BULKY = (f"{_IMAGES}/pages-", _CHUNKS)


class File(msgspec.Struct, frozen=True):
    size: int
    checksum: str


class Finding(msgspec.Struct, frozen=True):
    """Something that replicas of a snapshot will share or lose."""

    kind: str
    what: str
    advice: str


class GpuState(msgspec.Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    # As the container's own PID namespace numbers them.
    pids: tuple[int, ...] = ()
    memory: int = 0
    # In the order of `gpus`.
    memory_by_gpu: tuple[int, ...] = ()
    # The donor's device nodes and mounts that name one GPU.
    paths: tuple[str, ...] = ()


class Engine(msgspec.Struct, frozen=True):
    """An inference engine that the agent recognised."""

    name: str
    is_adapted: bool = False
    # The variables and flags that its adapter added.
    settings: tuple[str, ...] = ()
    # The processes that must bring the KV cache back, by container pid.
    released: tuple[int, ...] = ()

    def __str__(self) -> str:
        if not self.is_adapted:
            return f"{self.name} has no adapter, so it is captured as it is."
        added = f"For {self.name}, warmpod set {' '.join(self.settings) or 'nothing'}"
        return added + (", and had it release its KV cache." if self.released else ".")


class Memory(msgspec.Struct, frozen=True):
    """In bytes: the memory that is not in CRIU's images."""

    loaded: int = 0
    # The part of that which is shared memory.
    shared: int = 0
    # Not stored, and not loaded.
    zero: int = 0
    # Loaded, but stored already, or saved by compression.
    reused: int = 0
    compressed: int = 0


class Network(msgspec.Struct, frozen=True):
    addresses: tuple[str, ...] = ()
    # Whether any socket is bound or connected to one of the addresses.
    uses_addresses: bool = False
    tcp_ports: tuple[int, ...] = ()
    udp_ports: tuple[int, ...] = ()


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    created: float
    donor: str
    image: str
    key: dict[str, str]
    host: Host
    cold_start_seconds: float
    pause_seconds: float
    # Seconds, in their order.
    phases: dict[str, float] = {}
    memory: Memory = Memory()
    gpu: GpuState = GpuState()
    engine: Engine | None = None
    network: Network = Network()
    # Python processes that answer when told of their new identity, by container pid.
    agents: tuple[int, ...] = ()
    # Destinations of the volumes whose changes are saved, in the order of their archives.
    scratch: tuple[str, ...] = ()
    audit: tuple[Finding, ...] = ()
    files: dict[str, File] = {}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


class Layout(msgspec.Struct, frozen=True):
    """The names in one snapshot's folder."""

    path: str

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)

    @property
    def images(self) -> str:
        return self._at(_IMAGES)

    @property
    def memory(self) -> str:
        return self._at(_MEMORY)

    def pack(self, number: int) -> str:
        return f"{self.memory}/{number:014x}"

    @property
    def memory_map(self) -> str:
        return self._at("memory.map")

    @property
    def memory_chunks(self) -> str:
        return self._at(_CHUNKS)

    @property
    def last_restore(self) -> str:
        return self._at(_LAST_RESTORE)

    @property
    def rootfs_changes(self) -> str:
        return self._at("rootfs-diff.tar")

    def volume_changes(self, index: int) -> str:
        return self._at(f"volume-{index}.tar")

    @property
    def inputs(self) -> str:
        return self._at("inputs.msgpack")

    @property
    def set_aside(self) -> str:
        return self._at(_SET_ASIDE)

    @property
    def manifest(self) -> str:
        return self._at(_MANIFEST)

    @property
    def manifest_sum(self) -> str:
        return self._at(_MANIFEST_SUM)

    def present(self) -> list[str]:
        """The files that a manifest lists, relative to the folder."""
        top = set(os.listdir(self.path))
        folders = {_IMAGES} | (top & {_MEMORY})
        # Several restores may be writing their drafts of the last one.
        notes = (_MANIFEST, _MANIFEST_SUM, _SET_ASIDE, _LAST_RESTORE)
        names = [name for name in top - folders if not name.startswith(notes)]
        inner = [f"{folder}/{name}" for folder in folders for name in os.listdir(self._at(folder))]
        return sorted(names + inner)


class State(Enum):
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
    state: State
    manifest: Manifest | None = None
    problem: str = ""

    @property
    def id(self) -> str:
        return os.path.basename(self.layout.path)


class _Versioned(msgspec.Struct):
    format: int


def load(path: str, namespace: str, container: str) -> Snapshot:
    layout = Layout(path)
    try:
        data = records.read_bytes(layout.manifest)
        if records.read_bytes(layout.manifest_sum).strip() != checksums.of_bytes(data).encode():
            raise ValueError("its checksum is wrong")
        if (version := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
            problem = f"it has format {version}, from a newer release of warmpod"
            return Snapshot(layout, namespace, container, State.NEWER, problem=problem)
        manifest = msgspec.json.decode(data, type=Manifest)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        problem = f"{_MANIFEST} cannot be read: {printable(str(error))}"
        return Snapshot(layout, namespace, container, State.DAMAGED, problem=problem)
    if os.path.exists(layout.set_aside):
        note = records.read_if_sound(layout.set_aside, SetAside) or SetAside("it was set aside")
        return Snapshot(layout, namespace, container, State.SET_ASIDE, manifest, note.why)
    return Snapshot(layout, namespace, container, State.READY, manifest)


def seal(layout: Layout, manifest: Manifest) -> Manifest:
    """Sum every file, write the manifest, and put all of it on the disk."""
    names = layout.present()
    sizes = {name: os.path.getsize(os.path.join(layout.path, name)) for name in names}
    files = {name: File(sizes[name], found) for name, found in _sums(layout, sizes).items()}
    manifest = msgspec.structs.replace(manifest, files=files)
    data = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    records.write_bytes(layout.manifest, data)
    records.write_bytes(layout.manifest_sum, f"{checksums.of_bytes(data)}\n".encode())
    for name in (*names, _MANIFEST, _MANIFEST_SUM, *{os.path.dirname(name) for name in names}, "."):
        records.sync(os.path.join(layout.path, name))
    return manifest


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
    later = (*_BULKY, f"{_MEMORY}/")
    _verify(layout, {n: file for n, file in manifest.files.items() if not n.startswith(later)})


def verify_pages(layout: Layout, manifest: Manifest) -> None:
    """The rest, but for the packs: the loader verifies what it reads of those."""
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
    # One core is left for CRIU, or for the donor.
    threads = min(8, max(1, parallel.cores() - 1))
    chunks: dict[str, list[bytes]] = {name: [] for name in sizes}
    for (name, _), chunk in zip(jobs, parallel.each(of_chunk, jobs, threads), strict=True):
        chunks[name].append(chunk)
    return {name: checksums.combine(found) for name, found in chunks.items()}


def damaged(layout: Layout, what: str) -> Refusal:
    name = os.path.basename(layout.path)
    return Refusal(Reason.SNAPSHOT_DAMAGED, f"snapshot {name} is damaged: {what}")
