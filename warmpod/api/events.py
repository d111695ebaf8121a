"""What can happen to a container, and why. Events, `explain` and the manual share these names."""

from enum import Enum

import msgspec


class Event(Enum):
    RESTORED = "SnapshotRestored"
    """The container was restored, or has resumed from a save. The event names each probe setting
    that still costs time.
    """
    CAVEAT = "SnapshotCaveat"
    """A resumed program has lost something in its move, such as a connection. Or the pod names a
    snapshot of an earlier release, which holds state that is no longer allowed. To silence a kind
    of finding, list it in `warmpod.io/accept`.
    """
    MISS = "SnapshotMiss"
    """The container started cold, because no snapshot fits. The event says how it differs from the
    snapshots of its own controller, or lists all that is unsupported in its spec.
    """
    FALLBACK = "SnapshotFallback"
    """A restore failed, and the same container started cold. Kubernetes counts no restart. runc may
    have left one line in the container's log.
    """
    CAPTURED = "SnapshotCaptured"
    """A snapshot was saved. The event says how long the container was paused."""
    NOT_CAPTURED = "SnapshotNotCaptured"
    """The capture was skipped or failed. The container keeps running, unless the event says that it
    is restarted.
    """
    SET_ASIDE = "SnapshotSetAside"
    """Restored pods failed, so their snapshot is no longer used."""
    SHARED = "SnapshotShared"
    """This pod's snapshot was uploaded to the shared store."""
    NOT_SHARED = "SnapshotNotShared"
    """The upload failed. If the store was at fault, the node keeps trying."""
    SAVED = "Saved"
    """The container was saved for the pod that takes its place."""
    NOT_SAVED = "NotSaved"
    """A save was skipped or failed. The container keeps running, or is stopped as usual."""
    ASLEEP = "Asleep"
    """The container fell asleep. It is posted at most once a minute."""
    NOT_ASLEEP = "NotAsleep"
    """A sleep has failed, and the event says why. The container stays awake."""
    KEPT_AWAKE = "KeptAwake"
    """The container is not idle, and the event says why."""
    AWAKE = "Awake"
    """The container woke. It is posted at most once a minute."""
    WAKE_FAILED = "WakeFailed"
    """The container could not wake, and is restarted."""


class Reason(Enum):
    NO_SNAPSHOT = "NoSnapshot"
    """This container has no snapshot yet, or only one that holds what was downloaded under another
    pod template.
    """
    CAPTURE_REQUESTED = "CaptureRequested"
    """The pod has `warmpod.io/snapshot: capture`. In a Deployment, set it back to `auto`, or every
    pod starts cold.
    """
    WORKLOAD_CHANGED = "WorkloadChanged"
    """The image, the command, a variable or another field of the fingerprint differs from the
    snapshot's. If a variable differs in every pod, list it in `warmpod.io/ignore-env`.
    """
    FILES_CHANGED = "FilesChanged"
    """A file on a volume that the source pod read, looked for or made is now different, or changed
    during the capture.
    """
    SNAPSHOT_TOO_OLD = "SnapshotTooOld"
    """The snapshot is older than `warmpod.io/max-age`. This pod renews it."""
    HOST_DIFFERS = "HostDiffers"
    """The kernel, CRIU, driver, GPU model or CPU differs from the source pod's."""
    SNAPSHOT_UNUSABLE = "SnapshotUnusable"
    """The snapshot was set aside, or another release of warmpod wrote it: a newer one, or an
    earlier one that checked less.
    """
    BAD_ANNOTATION = "BadAnnotation"
    """An annotation has an unknown name or a bad value."""
    UNSUPPORTED = "Unsupported"
    """The pod uses a feature that warmpod cannot restore."""
    UNSAFE = "Unsafe"
    """A restored pod could lose data or give a different answer. The event names the process and
    the kind of finding. Apply the fix in the event, or list the kind in `warmpod.io/accept`.
    """
    NODE_NOT_SET_UP = "NodeNotSetUp"
    """A runtime handler, program, library, cluster key or GPU driver is missing or mismatched. Or
    the pod names a registry that the config does not list.
    """
    SNAPSHOT_DAMAGED = "SnapshotDamaged"
    """Part of the snapshot is missing, truncated or altered, on the node or in the shared store."""
    SNAPSHOT_UNTRUSTED = "SnapshotUntrusted"
    """None of this node's cluster keys authenticates the snapshot."""
    STORE_UNAVAILABLE = "StoreUnavailable"
    """The shared store or registry is down, full or slow to answer, or denies access. The event
    quotes its error.
    """
    FETCH_TOO_SLOW = "FetchTooSlow"
    """A cold start is faster than the rest of the fetch. The fetch continues for later pods."""
    RESTORE_FAILED = "RestoreFailed"
    """CRIU failed or timed out, or a restored process exited or did not answer. After a timeout,
    raise the setting that the event names.
    """
    LOAD_FAILED = "LoadFailed"
    """warmpod's loader failed."""
    REPLICA_FAILED = "ReplicaFailed"
    """A restored container crashed or never got ready."""
    DEADLINE_TOO_SHORT = "DeadlineTooShort"
    """The restore would take longer than the kubelet waits, and cannot go on in the background. Set
    the kubelet's `runtimeRequestTimeout` to the value in the event.
    """
    NODE_BUSY = "NodeBusy"
    """The restore queue was full, or the restore waited in it for 3/10 of the kubelet's
    `runtimeRequestTimeout`.
    """
    GPU_UNSUPPORTED = "GpuUnsupported"
    """The driver is too old, or cannot save a process. The event names the process."""
    GPU_FAILED = "GpuFailed"
    """A driver call failed or hung. `make gpu-check` tests the driver on that node."""
    GPU_STUCK = "GpuStuck"
    """A GPU checkpoint failed, or the source pod's state could not be copied back to its GPU."""
    GPU_FULL = "GpuFull"
    """The pod's GPU has too little free memory for the snapshot and its KV cache, or another
    container's capture held it for too long.
    """
    CAPTURE_IN_PROGRESS = "CaptureInProgress"
    """Another pod of this workload is being captured, perhaps on another node. A cold start is
    faster than waiting for it.
    """
    CAPTURE_BACKOFF = "CaptureBackoff"
    """Earlier attempts failed, so the next capture is delayed."""
    RESTARTED = "Restarted"
    """The container has restarted, and its emptyDirs or the other containers may hold requests, or
    its first run was not captured. For a capture on demand, a ConfigMap or Secret has changed since
    the container started.
    """
    NO_READY_SIGNAL = "NoReadySignal"
    """The container has no probe and no declared port, so there is no ready signal."""
    POD_UNKNOWN = "PodUnknown"
    """The API server gave an error, or took over 3 s, when asked about the pod, its service
    account, or its cluster, namespace and Secrets. A static pod needs `warmpod.io/ready`.
    """
    NEVER_READY = "NeverReady"
    """The source container exited, or was not ready within `capture.ready_timeout`."""
    START_NEEDS_TRAFFIC = "StartNeedsTraffic"
    """A peer reached the source pod before it was ready, or was waiting for it, so the capture was
    skipped. If the peer scrapes metrics, put `metrics` in the name of that port. If what it sent
    may be in every restored pod, list `inbound-traffic` in `warmpod.io/accept`.
    """
    HOOK_FAILED = "HookFailed"
    """A hook failed or timed out, or `verify` left nothing to compare."""
    ENGINE_FAILED = "EngineFailed"
    """vLLM or SGLang did not release its KV cache, allocate it again, or answer the test prompt."""
    ANSWER_DIFFERS = "AnswerDiffers"
    """A restored pod, or the source pod after its pause, gave another answer. The event names the
    fields.
    """
    DISK_FULL = "DiskFull"
    """A capture or a fetch would exceed `store.min_free` or `store.max_size`, and garbage
    collection cannot free enough.
    """
    MEMORY_LIMIT = "MemoryLimit"
    """A copy of the GPU memory fits neither the memory limit nor what the node can lend, or the OOM
    killer ended a process during the restore.
    """
    DUMP_FAILED = "DumpFailed"
    """CRIU cannot save something, a process has a uprobe, or the dump made no progress. The event
    names the cause.
    """
    FILES_NOT_SAVED = "FilesNotSaved"
    """A file that the container changed cannot be saved."""
    GRACE_TOO_SHORT = "GraceTooShort"
    """A save would take longer than the pod's grace period. The event gives one that is enough."""
    NO_SUCCESSOR = "NoSuccessor"
    """No pod could go on from a save. The pod's owner is deleted, or another pod has its place."""
    INTERRUPTED = "Interrupted"
    """The pod, one of its processes or warmpod was stopped during the work, or checking the files
    on volumes took too long.
    """
    INTERNAL_ERROR = "InternalError"
    """warmpod has a bug. Report it, with the traceback from the proxy's log."""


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
    Reason.NODE_NOT_SET_UP: "Run `kubectl warmpod doctor` with this node's name.",
    Reason.SNAPSHOT_DAMAGED: "It will not be used. If this recurs, check where it was stored.",
    Reason.SNAPSHOT_UNTRUSTED: "Compare `warmpod key ls` here and where it was made.",
    Reason.STORE_UNAVAILABLE: "Check the store and access to it with `kubectl warmpod doctor`.",
    Reason.FETCH_TOO_SLOW: "The fetch goes on for later pods. `kubectl warmpod pull` warms a node.",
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
        "Free space with `kubectl warmpod rm` or `unpin`, or see store.min_free and store.max_size."
    ),
    Reason.MEMORY_LIMIT: "Raise the container's memory limit.",
    Reason.DUMP_FAILED: "The workloads page of the manual lists what cannot be saved.",
    Reason.FILES_NOT_SAVED: "Move that file to a persistent volume, or into the image.",
    Reason.GRACE_TOO_SHORT: "",
    Reason.NO_SUCCESSOR: "",
    Reason.INTERRUPTED: "The next pod will try again.",
    Reason.INTERNAL_ERROR: "The warmpod service log on the node has the details.",
}

_OPENING = {
    Event.MISS: "Started cold",
    Event.FALLBACK: "Started cold after a failed restore",
    Event.NOT_CAPTURED: "No snapshot was captured",
    Event.SET_ASIDE: "Set a snapshot aside",
    Event.NOT_SHARED: "The snapshot is on this node alone",
    Event.NOT_SAVED: "It is not saved",
    Event.NOT_ASLEEP: "It could not fall asleep",
    Event.WAKE_FAILED: "It could not wake, and is restarted",
}
# Every workload meets these, so they are no warning.
_EXPECTED = (
    Reason.NO_SNAPSHOT,
    Reason.SNAPSHOT_TOO_OLD,
    Reason.CAPTURE_REQUESTED,
    Reason.CAPTURE_IN_PROGRESS,
    Reason.NO_SUCCESSOR,
)
# A container can have any number of these.
RECURRING = (Event.ASLEEP, Event.AWAKE, Event.KEPT_AWAKE, Event.SAVED, Event.NOT_SAVED)
# For a sleep, the advice on other reasons would speak of snapshots.
_SLEEP_REASONS = (Reason.DISK_FULL, Reason.MEMORY_LIMIT, Reason.GPU_FULL, Reason.INTERNAL_ERROR)
# For a save, the advice on these would.
_ABOUT_SNAPSHOTS = (
    Reason.UNSUPPORTED,
    Reason.INTERRUPTED,
    Reason.RESTARTED,
    Reason.CAPTURE_IN_PROGRESS,
    Reason.LOAD_FAILED,
)


def how_to_inspect(namespace: str, snapshot: str) -> str:
    return f"kubectl warmpod inspect -n {namespace} {snapshot}"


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
    # For a restore: it was that of a save.
    is_resume: bool = False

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
        if self.event is Event.NOT_SAVED and self.reason in _ABOUT_SNAPSHOTS:
            advice = ""
        return " ".join(filter(None, (cause, restart, advice, self.sequel)))
