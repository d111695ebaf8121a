"""What the proxy tells the shim about one container, and what the shim answers.

All of it lives in one root-only folder for each container. The shim takes instructions from
nowhere else.
"""

import os
import re
from enum import Enum

import msgspec

from warmpod.api.events import Outcome
from warmpod.api.probes import Probe
from warmpod.api.settings import Settings
from warmpod.linux import atomicfile
from warmpod.snapshot.host import Gpu, GpuSharing, Host
from warmpod.snapshot.volumes import Volume

FORMAT = 1
PLAN = "plan.json"
RESTORED = "restored"
DIRTY = "dirty.msgpack"
LOG = "shim.log"
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")


class Pod(msgspec.Struct, frozen=True):
    namespace: str
    name: str
    uid: str
    sandbox: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Owner(msgspec.Struct, frozen=True):
    """A pod's service account. A namespace that is made anew has none of the old one's."""

    # Empty for a static pod, and on a node without an API server.
    uid: str = ""
    # 0 if it is not known.
    created: float = 0


class Container(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str
    pod: Pod
    attempt: int = 0
    addresses: tuple[str, ...] = ()
    # The variables that differ between replicas.
    identity: dict[str, str] = {}
    volumes: tuple[Volume, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    # Whether its CUDA processes get a job file, without which they cannot share GPU memory.
    has_cuda_job: bool = False
    gpu_sharing: GpuSharing | None = None
    control_dir: str = ""
    ready: Probe | None = None
    # What a restored container must pass, for its snapshot to stay in use.
    probation: Probe | None = None
    before_capture: Probe | None = None
    after_restore: Probe | None = None


class LivenessProbes(msgspec.Struct, frozen=True):
    """The kubelet's probes whose failure would get a container of the pod killed."""

    probes: tuple[Probe, ...] = ()
    # Without the pod's spec, any kubelet request to a probed port is taken to be one of them.
    any_path: bool = False
    declared_ports: tuple[int, ...] = ()


class CaptureOptions(msgspec.Struct, frozen=True, kw_only=True):
    image: str
    warmup: Probe | None = None
    # Paths in the container of the files that the kubelet makes anew for each pod.
    per_pod_files: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    # Names of the variables that the pod's spec fills with its own name or address.
    downward_env: tuple[str, ...] = ()
    # Whether the bulk of the memory is kept for the loader, and not in CRIU's images.
    packs_memory: bool = False


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """With neither `restore` nor `capture`, the container just starts cold."""

    format: int = FORMAT
    settings: Settings
    container: Container
    watch: LivenessProbes = LivenessProbes()
    ignore_paths: tuple[str, ...] = ()
    key: dict[str, str] = {}
    workload: str = ""
    portable_key: dict[str, str] = {}
    # The fields of both keys that an earlier release wrote differently, as it wrote them.
    former_fields: dict[str, str] = {}
    owner: Owner = Owner()
    hint: str = ""
    host: Host | None = None
    # The snapshot's folder.
    restore: str | None = None
    capture: CaptureOptions | None = None
    # On the monotonic clock. A restore gives up then, to leave time for the cold start.
    deadline: float = 0
    # On that clock too: when the kubelet asked for the start, and when this plan was done.
    asked: float = 0
    planned: float = 0


class Step(Enum):
    """Lines between the proxy and a capture. An outcome, as JSON, is the capture's last line."""

    LISTENING = b"listening\n"
    MAY_I_PAUSE = b"may I pause\n"
    PAUSE = b"pause\n"
    RESUMED = b"resumed\n"
    MAY_I_PUBLISH = b"may I publish\n"
    PUBLISH = b"publish\n"


class StateDir:
    def __init__(self, path: str) -> None:
        self.path = path
        self.plan = self._at(PLAN)
        # The proxy's own note, from when the container was created.
        self.origin = self._at("origin.json")
        self.checkpoint_order = self._at("checkpoint.json")
        self.demand = self._at("demand.json")
        self.outcome = self._at("outcome.json")
        # Tells the wrapper that `start` has nothing left to do.
        self.restored = self._at(RESTORED)
        # Holds the path of the snapshot that this container was the donor of.
        self.captured = self._at("captured")
        # Exists while a restore has changed files that a cold start must not see.
        self.dirty = self._at(DIRTY)
        self.volume_backups = self._at("backup")
        self.original_spec = self._at("config.json")
        # A bundle that holds the spec as NVIDIA's runtime edits it, if that is the runtime.
        self.injected = self._at("injected")
        self.injected_spec = self._at("injected/config.json")
        # How containerd called the runtime, for the calls that the shim makes later.
        self.launch = self._at("launch.json")
        self.runc_log = self._at("runc.log")
        # With a pid appended, it exists while that process runs the runtime for a shim.
        self.runc_group = self._at("runc-group.")
        self.criu_config = self._at("criu.conf")
        self.criu_work = self._at("criu")
        self.guest = self._at("guest")
        self.donor_socket = self._at("donor.sock")
        # Exists while the container may be frozen or its GPU locked.
        self.paused = self._at("paused")
        # Exists while a hook or an engine adapter has left the workload unable to serve.
        self.prepared = self._at("prepared")
        # Exists once the shim has killed the container, which may take a while to die.
        self.killed = self._at("killed")
        # Held by whichever process is acting on the running container.
        self.lock = self._at("lock")
        # Exists once a workload that uses the control directory has been told to go on.
        self.released = self._at("released")
        self.log = self._at(LOG)

    @classmethod
    def of(cls, settings: Settings, container_id: str) -> "StateDir":
        if not _CONTAINER_ID.fullmatch(container_id):
            raise ValueError(f"not a container id: {container_id!r}")
        return cls(os.path.join(settings.containers_dir, container_id))

    @classmethod
    def all(cls, settings: Settings) -> list["StateDir"]:
        try:
            names = os.listdir(settings.containers_dir)
        except FileNotFoundError:
            return []
        return [cls(os.path.join(settings.containers_dir, name)) for name in names]

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)

    def read_plan(self) -> Plan:
        try:
            return atomicfile.decode(atomicfile.read_bytes(self.plan), Plan, FORMAT)
        except atomicfile.Newer as newer:
            raise ValueError(f"{self.plan}: {newer}") from None

    def read_outcome(self) -> Outcome | None:
        return atomicfile.read_if_sound(self.outcome, Outcome)
