"""What can happen to a container, and why. Events, `explain` and the manual share these names."""

from enum import Enum

import msgspec


class Event(Enum):
    RESTORED = "SnapshotRestored"
    CAVEAT = "SnapshotCaveat"
    MISS = "SnapshotMiss"
    FALLBACK = "SnapshotFallback"
    CAPTURED = "SnapshotCaptured"
    NOT_CAPTURED = "SnapshotNotCaptured"
    SET_ASIDE = "SnapshotSetAside"
    SHARED = "SnapshotShared"
    NOT_SHARED = "SnapshotNotShared"
    ASLEEP = "Asleep"
    NOT_ASLEEP = "NotAsleep"
    KEPT_AWAKE = "KeptAwake"
    AWAKE = "Awake"
    WAKE_FAILED = "WakeFailed"


class Reason(Enum):
    NO_SNAPSHOT = "NoSnapshot"
    CAPTURE_REQUESTED = "CaptureRequested"
    WORKLOAD_CHANGED = "WorkloadChanged"
    FILES_CHANGED = "FilesChanged"
    SNAPSHOT_TOO_OLD = "SnapshotTooOld"
    HOST_DIFFERS = "HostDiffers"
    SNAPSHOT_UNUSABLE = "SnapshotUnusable"
    BAD_ANNOTATION = "BadAnnotation"
    UNSUPPORTED = "Unsupported"
    UNSAFE = "Unsafe"
    NODE_NOT_SET_UP = "NodeNotSetUp"
    SNAPSHOT_DAMAGED = "SnapshotDamaged"
    SNAPSHOT_UNTRUSTED = "SnapshotUntrusted"
    STORE_UNAVAILABLE = "StoreUnavailable"
    FETCH_TOO_SLOW = "FetchTooSlow"
    RESTORE_FAILED = "RestoreFailed"
    LOAD_FAILED = "LoadFailed"
    REPLICA_FAILED = "ReplicaFailed"
    DEADLINE_TOO_SHORT = "DeadlineTooShort"
    NODE_BUSY = "NodeBusy"
    GPU_UNSUPPORTED = "GpuUnsupported"
    GPU_FAILED = "GpuFailed"
    GPU_STUCK = "GpuStuck"
    GPU_FULL = "GpuFull"
    CAPTURE_IN_PROGRESS = "CaptureInProgress"
    CAPTURE_BACKOFF = "CaptureBackoff"
    RESTARTED = "Restarted"
    NO_READY_SIGNAL = "NoReadySignal"
    POD_UNKNOWN = "PodUnknown"
    NEVER_READY = "NeverReady"
    START_NEEDS_TRAFFIC = "StartNeedsTraffic"
    HOOK_FAILED = "HookFailed"
    ENGINE_FAILED = "EngineFailed"
    ANSWER_DIFFERS = "AnswerDiffers"
    DISK_FULL = "DiskFull"
    MEMORY_LIMIT = "MemoryLimit"
    DUMP_FAILED = "DumpFailed"
    FILES_NOT_SAVED = "FilesNotSaved"
    INTERRUPTED = "Interrupted"
    INTERNAL_ERROR = "InternalError"


_READ_THE_LOG = "The warmpod service log on the node has the details."

ADVICE = {
    Reason.NO_SNAPSHOT: "",
    Reason.CAPTURE_REQUESTED: "",
    Reason.WORKLOAD_CHANGED: "",
    Reason.FILES_CHANGED: "If that file does not matter, list it in warmpod.io/ignore-paths.",
    Reason.SNAPSHOT_TOO_OLD: "To keep snapshots for longer, set warmpod.io/max-age.",
    Reason.HOST_DIFFERS: "",
    Reason.SNAPSHOT_UNUSABLE: "",
    Reason.BAD_ANNOTATION: "Correct the annotation and create the pod again.",
    Reason.UNSUPPORTED: "Change that, or set warmpod.io/snapshot to off.",
    Reason.UNSAFE: "",
    Reason.NODE_NOT_SET_UP: "Run `warmpod doctor` on this node.",
    Reason.SNAPSHOT_DAMAGED: "It will not be used. If this recurs, check where it was stored.",
    Reason.SNAPSHOT_UNTRUSTED: "Compare `warmpod key ls` here and where it was made.",
    Reason.STORE_UNAVAILABLE: "Check the store and the node's access to it with `warmpod doctor`.",
    Reason.FETCH_TOO_SLOW: "The fetch goes on for the next pod. `warmpod pull` warms a node.",
    Reason.RESTORE_FAILED: "",
    Reason.LOAD_FAILED: "The next snapshot will leave all memory to CRIU, which is slower.",
    Reason.REPLICA_FAILED: "The next start is cold. The container's own log may say what broke.",
    Reason.DEADLINE_TOO_SHORT: "",
    Reason.NODE_BUSY: "See restore.concurrency and restore.queue in the node's config.",
    Reason.GPU_UNSUPPORTED: "",
    Reason.GPU_FAILED: "The GPU page of the manual lists what the driver cannot save.",
    Reason.GPU_STUCK: "The container was killed so that the kubelet restarts it. Check the GPU.",
    Reason.GPU_FULL: "Find what else is using that GPU's memory.",
    Reason.CAPTURE_IN_PROGRESS: "Pods that start after it will restore.",
    Reason.CAPTURE_BACKOFF: "To try again at once, change warmpod.io/version.",
    Reason.RESTARTED: "The next new pod will be captured.",
    Reason.NO_READY_SIGNAL: "Add a readiness probe, declare its port, or set warmpod.io/ready.",
    Reason.POD_UNKNOWN: "Check kubernetes.kubeconfig in warmpod's config, and the API server.",
    Reason.NEVER_READY: "Check the readiness probe, or raise capture.ready_timeout on the node.",
    Reason.START_NEEDS_TRAFFIC: "The traffic was let through.",
    Reason.HOOK_FAILED: "Correct that annotation, or see the container's own log.",
    Reason.ENGINE_FAILED: "The container's own log may say why.",
    Reason.ANSWER_DIFFERS: (
        "Check the GPU. If that field may differ, set warmpod.io/verify to a hook without it."
    ),
    Reason.DISK_FULL: (
        "Free space with `warmpod rm` or `warmpod unpin`, or see store.min_free and store.max_size."
    ),
    Reason.MEMORY_LIMIT: "Raise the container's memory limit.",
    Reason.DUMP_FAILED: "The workloads page of the manual lists what cannot be saved.",
    Reason.FILES_NOT_SAVED: "Move that file to a persistent volume, or into the image.",
    Reason.INTERRUPTED: "The next pod will try again.",
    Reason.INTERNAL_ERROR: _READ_THE_LOG,
}

_OPENING = {
    Event.MISS: "Started cold",
    Event.FALLBACK: "Started cold after a failed restore",
    Event.NOT_CAPTURED: "No snapshot was captured",
    Event.SET_ASIDE: "Set a snapshot aside",
    Event.NOT_SHARED: "The snapshot is on this node alone",
    Event.NOT_ASLEEP: "It could not fall asleep",
    Event.WAKE_FAILED: "It could not wake, and is restarted",
}
# Every workload meets these, so they are no warning.
_EXPECTED = (
    Reason.NO_SNAPSHOT,
    Reason.SNAPSHOT_TOO_OLD,
    Reason.CAPTURE_REQUESTED,
    Reason.CAPTURE_IN_PROGRESS,
)
# A container can have any number of these.
RECURRING = (Event.ASLEEP, Event.AWAKE, Event.KEPT_AWAKE)
# For a sleep, the advice on other reasons would speak of snapshots.
_SLEEP_REASONS = (Reason.DISK_FULL, Reason.MEMORY_LIMIT, Reason.GPU_FULL, Reason.INTERNAL_ERROR)


class Outcome(msgspec.Struct, frozen=True):
    event: Event
    detail: str
    reason: Reason | None = None
    snapshot: str | None = None
    sequel: str = ""
    # For a miss: the fields of the key that differ from those of `snapshot`.
    differences: tuple[str, ...] = ()
    # For a capture or a restore: seconds by phase, the snapshot's bytes, and the cold start.
    phases: dict[str, float] = {}
    size: int = 0
    cold_start_seconds: float = 0
    # Bytes that were fetched from a shared store for this start.
    fetched: int = 0
    # It is a warning even if its reason is one that every workload meets.
    is_unwanted: bool = False
    # For a fallback: the restore was detached, so the cold start is that of a new container.
    has_restarted: bool = False
    # For a backoff: why the last capture failed.
    cause: Reason | None = None

    @property
    def is_warning(self) -> bool:
        is_usual = self.event is not Event.CAVEAT and self.reason in (None, *_EXPECTED)
        return self.is_unwanted or not is_usual

    def message(self) -> str:
        if self.reason is None:
            return " ".join(filter(None, (f"{self.detail}.", self.sequel)))
        cause = f"{_OPENING[self.event]} ({self.reason.value}): {self.detail}."
        restart = "The restore failed late, so the container is restarted." * self.has_restarted
        is_sleep = self.event in (Event.NOT_ASLEEP, Event.WAKE_FAILED)
        advice = "" if is_sleep and self.reason not in _SLEEP_REASONS else ADVICE[self.reason]
        return " ".join(filter(None, (cause, restart, advice, self.sequel)))
