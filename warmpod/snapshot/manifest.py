"""A snapshot's manifest. docs/dev/formats.md describes it."""

import msgspec

from warmpod.snapshot.host import Gpu, Host

FORMAT = 5
# A snapshot has the lowest format that can hold it, so that earlier releases can use it.
WITHOUT_GPU_MAP, WITH_GPU_MAP, SAVE_FORMAT = 3, 4, 5
# Raise it when the survey begins to refuse what it let pass. Older snapshots are then used only by
# pods that name them.
RULES = 1


class File(msgspec.Struct, frozen=True):
    size: int
    checksum: str


class Finding(msgspec.Struct, frozen=True):
    """Something that the pods restored from a snapshot will share or lose."""

    kind: str
    what: str
    advice: str
    # Whether only a pod that accepts this kind may be restored from the snapshot.
    is_wrong: bool = False


class GpuState(msgspec.Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    # As the container's own PID namespace numbers them.
    pids: tuple[int, ...] = ()
    memory: int = 0
    # In the order of `gpus`: what the container uses while it serves, with any KV cache.
    memory_by_gpu: tuple[int, ...] = ()
    # The source pod's device nodes and mounts that name one GPU.
    paths: tuple[str, ...] = ()
    # Whether the GPU map holds the GPUs' memory. `memory` is then only what entered the processes.
    has_map: bool = False


class Engine(msgspec.Struct, frozen=True):
    """An inference engine that the agent recognised."""

    name: str
    is_adapted: bool = False
    # The variables and flags that its adapter added.
    settings: tuple[str, ...] = ()
    # The processes that must bring the KV cache back, by container pid.
    released: tuple[int, ...] = ()
    # Those that must open NVML again.
    closed_nvml: tuple[int, ...] = ()
    # Whether it is newer than every release that its adapter was checked against.
    is_newer: bool = False

    def __str__(self) -> str:
        if not self.is_adapted:
            return f"{self.name} has no adapter, so it is captured as it is."
        added = f"For {self.name}, warmpod set {' '.join(self.settings) or 'nothing'}"
        added += ", and had it release its KV cache." if self.released else "."
        newer = " That release is newer than any that warmpod was checked against."
        return added + newer if self.is_newer else added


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
    # Those of the connections within the container that one end has begun to close.
    closing_ports: tuple[int, ...] = ()


class Fetched(msgspec.Struct, frozen=True):
    """What start-up took from the network. Nothing can tell whether that is still current."""

    peers: tuple[str, ...]
    time: float
    # Of the source pod's template.
    revision: str


class ThreadSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """Only those that the program chose. `pid` and `tid` are as the container numbers them."""

    pid: int
    tid: int
    cpus: tuple[int, ...] = ()
    io_priority: int | None = None
    # The content of files in /proc/TID, by name.
    files: dict[str, str] = {}


class SocketOption(msgspec.Struct, frozen=True):
    pid: int
    fd: int
    level: int
    number: int
    value: bytes


class SocketOwner(msgspec.Struct, frozen=True):
    """What SO_PEERCRED gives for a Unix socket. CRIU makes every socket as root."""

    pid: int
    fd: int
    uid: int
    gid: int
    # For a listener.
    backlog: int | None = None


class Repairs(msgspec.Struct, frozen=True):
    """What CRIU drops, and a restore sets again."""

    # The CPUs that the source container could use.
    cpus: tuple[int, ...] = ()
    threads: tuple[ThreadSettings, ...] = ()
    socket_options: tuple[SocketOption, ...] = ()
    socket_owners: tuple[SocketOwner, ...] = ()


class Tolerances(msgspec.Struct, frozen=True, omit_defaults=True):
    """What start-up never looked at, so that a restored pod may differ in it."""

    memory_limit: bool = False
    # The ConfigMap and Secret volumes in which it listed no directory, by their mount path.
    unlisted: tuple[str, ...] = ()
    # The names that it looked for in vain, with slashes between them.
    misses: str = ""
    # For a promoted snapshot: the fields that are in `NamespaceBindings.unread`.
    unread: tuple[str, ...] = ()


class NamespaceBindings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a snapshot holds of its namespace and cluster."""

    # The uids of the Service default/kubernetes and of the namespace. Empty if not known.
    cluster: str = ""
    namespace_uid: str = ""
    # A digest of each value, by SECRET/KEY. It is empty if the Secret could not be read.
    secrets: dict[str, str] = {}
    # The tokens that start-up read, and the variables and files that told it its namespace.
    tokens: tuple[str, ...] = ()
    namespace: tuple[str, ...] = ()
    # The fingerprint's files that name the namespace or the cluster, and were never opened.
    unread: tuple[str, ...] = ()


class Save(msgspec.Struct, frozen=True):
    """What makes a snapshot the state of one program, which goes on in one other pod."""

    lineage: str
    # Where the API server has the pod's StatefulSet or Job, and its uid. Empty for a bare pod.
    owner_path: str
    owner_uid: str
    expires: float
    # When `kubectl rollout restart` was last run on the pod's template.
    restarted_at: float
    # Whether it was made for a shared store. Copies on nodes then go when that one does.
    is_shared: bool


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = WITHOUT_GPU_MAP
    created: float
    # The name of the source pod.
    donor: str
    # What made that pod, such as Deployment/llm. Empty for a bare pod, and None if not noted.
    controller: str | None = None
    labels: dict[str, str] = {}
    # None if they were not noted.
    ties: NamespaceBindings | None = None
    # NAMESPACE/ID of the snapshot that it is a copy of.
    promoted_from: str = ""
    image: str
    # The fingerprint.
    key: dict[str, str]
    # The same fields, hashed without this node's secret. It is shown nowhere.
    portable_key: dict[str, str] = {}
    # The uid of the source pod's service account, or "" if it had none. None before format 3.
    owner: str | None = None
    # A digest of what is known of the workload's pods before their containers exist.
    hint: str = ""
    # Taken from a container that was serving. It is used only where it is named.
    is_on_demand: bool = False
    name: str = ""
    save: Save | None = None
    host: Host
    cold_start_seconds: float
    pause_seconds: float
    # Seconds, in their order.
    phases: dict[str, float] = {}
    memory: Memory = Memory()
    gpu: GpuState = GpuState()
    engine: Engine | None = None
    # What restored pods' answers are checked on, or why not. None before such checks existed.
    answer_check: str | None = None
    network: Network = Network()
    fetched: Fetched | None = None
    # The version of the rules that its survey applied.
    rules: int = 0
    # The source pod's values of the variables that name a pod or its node.
    source_env: dict[str, str] = {}
    # Python processes that answer when told of their new identity, by container pid.
    agents: tuple[int, ...] = ()
    # What start-up read of the variables that only some pods share, such as the node's name.
    kept_env: dict[str, str] = {}
    # As the spec gave it. None if the fingerprint holds the exact score.
    oom_score: int | None = None
    # Destinations of the volumes whose changes are saved, in the order of their archives.
    scratch: tuple[str, ...] = ()
    repairs: Repairs = Repairs()
    leeway: Tolerances = Tolerances()
    # Whether it holds all that the postStart hook did, so that the hook is not run again.
    has_post_start: bool = False
    audit: tuple[Finding, ...] = ()
    files: dict[str, File] = {}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def namespace(self) -> str:
        return self.key["namespace"]

    @property
    def container(self) -> str:
        return self.key["container"]
