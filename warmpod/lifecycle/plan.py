"""How one container is to start. The proxy writes the plan once, and the wrapper carries it out."""

import os
from typing import Any

import msgspec

from warmpod.api.annotations import Depth
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Outcome
from warmpod.api.probes import Probe, Schedule
from warmpod.api.settings import Settings
from warmpod.snapshot.host import Gpu, GpuSharing, Host
from warmpod.snapshot.manifest import NamespaceBindings
from warmpod.snapshot.volumes import Volume

FORMAT = 2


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


class Sleep(msgspec.Struct, frozen=True, kw_only=True):
    # Seconds without use.
    after: float
    depth: Depth
    # The network probes of all of the pod's containers, and the period of each.
    probes: tuple[Probe, ...] = ()
    periods: tuple[int, ...] = ()
    # This container's probes that run a command, and those of the pod's other containers.
    commands: tuple[tuple[str, ...], ...] = ()
    nearby: tuple[tuple[str, ...], ...] = ()
    # The ports that it declares or is probed on.
    ports: tuple[int, ...] = ()
    metrics_path: str = ""


class Lineage(msgspec.Struct, frozen=True, kw_only=True):
    """A container with warmpod.io/resume, and those in later pods that take its place."""

    digest: str
    owner_path: str
    owner_uid: str
    pod_created: float
    # In seconds. See LedgerEntry for the second.
    save_every: float
    notice: float


class SaveOrder(msgspec.Struct, frozen=True, kw_only=True):
    # For a save in place of a stop: when it must have ended, on the monotonic clock.
    deadline: float | None = None
    grace: float = 0
    # For a periodic save: the seconds until the next.
    period: float = 0
    # The id of the container's last save.
    earlier: str = ""

    @property
    def is_final(self) -> bool:
        return self.deadline is not None


class Container(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str
    pod: Pod
    # What made the pod, such as Deployment/llm. Empty for a bare pod.
    controller: str = ""
    # It changes with the pod's template. Empty for a bare pod.
    revision: str = ""
    # When `kubectl rollout restart` was last run on that template. 0 if never.
    restarted_at: float = 0
    has_company: bool = True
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
    # If there are any, it must also accept connections on one of these to be ready.
    ready_ports: tuple[int, ...] = ()
    # What `ready` is, if the container has no readiness or startup probe and names none.
    ready_source: str = ""
    schedules: tuple[Schedule, ...] = ()
    # The command of its postStart hook.
    post_start: tuple[str, ...] = ()
    # What a restored container must pass, for its snapshot to stay in use.
    health_check: Probe | None = None
    before_capture: Probe | None = None
    after_restore: Probe | None = None
    verify: Probe | None = None
    sleep: Sleep | None = None
    lineage: Lineage | None = None


class LivenessProbes(msgspec.Struct, frozen=True):
    """The kubelet's probes whose failure would get a container of the pod killed."""

    probes: tuple[Probe, ...] = ()
    # Without the pod's spec, any kubelet request to a probed port is taken to be one of them.
    any_path: bool = False
    # Those of `probes` that only other containers have.
    others: tuple[Probe, ...] = ()
    # Whether the pod is Ready, and gets users' traffic, before it is captured.
    is_exposed: bool = False
    # The ports of readiness probes and of metrics. With those of `probes`, they are gated.
    served_ports: tuple[int, ...] = ()
    # This container's probes that run a command, and those of the pod's other containers.
    commands: tuple[tuple[str, ...], ...] = ()
    nearby: tuple[tuple[str, ...], ...] = ()
    # A capture gives way to these: the pod's HTTP preStop hooks, and this container's exec one.
    pre_stop: tuple[Probe, ...] = ()
    pre_stop_command: tuple[str, ...] = ()


class CaptureOptions(msgspec.Struct, frozen=True, kw_only=True):
    image: str
    warmup: Probe | None = None
    # Paths in the container of the files that the kubelet makes anew for each pod.
    per_pod_files: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    # Those that start-up must not keep: most tokens, and those with the pod's name or UID.
    expiring_files: tuple[str, ...] = ()
    naming_files: tuple[str, ...] = ()
    # The folders in which the kubelet keeps the current content of its ConfigMaps and Secrets.
    config_versions: tuple[str, ...] = ()
    # Names of the variables that hold the pod's own name or address, which no later pod has.
    downward_env: tuple[str, ...] = ()
    # Those whose value a later pod may have again, such as the node's name.
    recurring_env: tuple[str, ...] = ()
    # Whether the bulk of the memory is kept for the loader, and not in CRIU's images.
    packs_memory: bool = False
    labels: dict[str, str] = {}
    # As far as they are known before the start.
    ties: NamespaceBindings | None = None
    # These become ties if start-up reads them.
    namespace_files: tuple[str, ...] = ()
    cluster_files: tuple[str, ...] = ()
    service_env: tuple[str, ...] = ()


class Fingerprint(msgspec.Struct, frozen=True, kw_only=True):
    """What decides which snapshots a container may use."""

    # A keyed hash of each field, which only this node can compare, and a digest of them all.
    key: dict[str, str]
    workload: str
    # The same fields in a form that other nodes can compare.
    portable_key: dict[str, str]
    # The fields of both keys that an earlier release wrote differently, as it wrote them.
    former_fields: dict[str, str] = {}
    owner: Owner = Owner()
    # A digest of what is known of the workload as soon as its pod arrives.
    hint: str = ""
    host: Host


class BasePlan(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    format: int = FORMAT
    settings: Settings
    container: Container
    liveness: LivenessProbes = LivenessProbes()
    ignore_paths: tuple[str, ...] = ()
    # The kinds of finding that the pod lists in warmpod.io/accept.
    accept: tuple[str, ...] = ()
    # The version of the GPU driver, if the container has GPUs.
    driver: str = ""

    def fields(self, *names: str) -> dict[str, Any]:
        """The fields that every plan has and the named ones, to make another kind of plan."""
        return {name: getattr(self, name) for name in (*BasePlan.__struct_fields__, *names)}


class ColdPlan(BasePlan, frozen=True, kw_only=True, tag="cold"):
    # None if planning failed before that point. The container then cannot be captured on demand.
    fingerprint: Fingerprint | None = None


class CapturePlan(BasePlan, frozen=True, kw_only=True, tag="capture"):
    fingerprint: Fingerprint
    capture: CaptureOptions
    # For a container that is running already: the name for its snapshot, which may be empty.
    on_demand: str | None = None
    save: SaveOrder | None = None

    @property
    def is_final_save(self) -> bool:
        return self.save is not None and self.save.is_final


class Detach(msgspec.Struct, frozen=True):
    """On the monotonic clock: when the wrapper's two calls return, and when to give up."""

    create: float
    start: float
    limit: float


class RestorePlan(BasePlan, frozen=True, kw_only=True, tag="restore"):
    fingerprint: Fingerprint
    # The snapshot's directory.
    snapshot: str
    # Where it is until its fetch has ended, and how long the restore may wait for that fetch.
    incoming: str = ""
    fetch_until: float | None = None
    cold_start_seconds: float = 0
    # Bytes that were fetched from a shared store for this start.
    fetched: int = 0
    # On the monotonic clock. The restore gives up then, to leave time for a cold start.
    deadline: float = 0
    # None if the restore must end by the deadline.
    detach: Detach | None = None
    # On that clock too: when the kubelet asked for the start, and when this plan was done.
    asked: float = 0
    planned: float = 0
    # How much earlier its start is reported, if it passes its probes. In seconds.
    head_start: float = 0
    # What the event adds, such as how long the pod waited for the snapshot.
    notes: tuple[str, ...] = ()
    # The snapshot is a save, so the program is the same one and not a clone.
    is_resume: bool = False


KeyedPlan = CapturePlan | RestorePlan
Plan = ColdPlan | CapturePlan | RestorePlan


def kept_for_from(save: str) -> str:
    return f"The save is kept, for a pod with warmpod.io/from: {save}."


def failure_outcome(plan: Plan | None, failure: SnapshotError) -> Outcome | None:
    """What to report if the plan's start fails. A cold start has nothing to fall back from."""
    if isinstance(plan, RestorePlan):
        outcome = failure.outcome(Event.FALLBACK, os.path.basename(plan.snapshot))
        sequel = kept_for_from(os.path.basename(plan.snapshot)) if plan.is_resume else ""
        return msgspec.structs.replace(outcome, fetched=plan.fetched, sequel=sequel)
    return failure.outcome(Event.NOT_CAPTURED) if isinstance(plan, CapturePlan) else None
