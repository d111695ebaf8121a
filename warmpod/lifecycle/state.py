"""Where a container is in its life, and what must be undone if its worker dies there."""

import time
from enum import Enum

import msgspec

from warmpod.api.events import Outcome

FORMAT = 2
# Nanoseconds between two reports, so that their times differ as floats too.
_APART = 1000

replace = msgspec.structs.replace


class Phase(Enum):
    CREATED = "Created"
    PLANNED = "Planned"
    GATED = "Gated"
    PAUSED = "Paused"
    PACKING = "Packing"
    RESTORING = "Restoring"
    VERIFYING = "Verifying"
    RUNNING = "Running"
    FALLING_ASLEEP = "FallingAsleep"
    ASLEEP = "Asleep"
    WAKING = "Waking"
    STOPPED = "Stopped"


# The diagram in docs/dev/architecture.md shows this table. Stopped can follow any phase.
TRANSITIONS = {
    Phase.CREATED: (Phase.PLANNED,),
    Phase.PLANNED: (Phase.RUNNING, Phase.GATED, Phase.RESTORING),
    Phase.GATED: (Phase.PAUSED, Phase.RUNNING),
    Phase.PAUSED: (Phase.PACKING, Phase.RUNNING),
    Phase.PACKING: (Phase.RUNNING,),
    Phase.RESTORING: (Phase.VERIFYING, Phase.RUNNING),
    Phase.VERIFYING: (Phase.RUNNING,),
    Phase.RUNNING: (Phase.GATED, Phase.FALLING_ASLEEP),
    Phase.FALLING_ASLEEP: (Phase.ASLEEP, Phase.WAKING),
    Phase.ASLEEP: (Phase.WAKING,),
    Phase.WAKING: (Phase.RUNNING,),
    Phase.STOPPED: (),
}

MEANING = {
    Phase.CREATED: "the kubelet has not started it yet",
    Phase.PLANNED: "containerd is starting it",
    Phase.GATED: "it gets no traffic until it is ready and captured",
    Phase.PAUSED: "it is being captured",
    Phase.PACKING: "it is serving, and its snapshot is being written",
    Phase.RESTORING: "it is being restored",
    Phase.VERIFYING: "it was restored, and has yet to pass its readiness probe",
    Phase.RUNNING: "warmpod is doing nothing to it",
    Phase.FALLING_ASLEEP: "it is leaving its GPU, or moving its memory to disk",
    Phase.ASLEEP: "it is idle and off its GPU, and any use will wake it",
    Phase.WAKING: "it is getting its memory back, or waiting for room on its GPU",
    Phase.STOPPED: "it has exited",
}

# The phases that each operation can end from.
CAPTURING = (Phase.GATED, Phase.PAUSED, Phase.PACKING)
STARTING = (Phase.PLANNED, Phase.RESTORING)


class Undo(Enum):
    # The container may be frozen, or its GPU locked or checkpointed.
    THAW = "thaw"
    # A hook or an engine adapter has left the workload unable to serve.
    HOOKS = "hooks"
    # containerd knows the container, whose restore is not committed. It must be killed.
    DISCARD = "discard"
    # Its GPU memory may be only in the files of a worker. If that worker dies, it must be killed.
    GPU_IN_FILES = "gpu-in-files"
    # It may be off its GPU for a sleep. Its sleep worker sees to that for as long as it lives.
    WAKE = "wake"
    # Only its sleep worker has its memory. If that worker dies, it must be killed.
    PAGES = "pages"


class PostStart(Enum):
    """Where the container's postStart hook stands."""

    DUE = "due"
    # The snapshot holds all that it did, so the kubelet's call is answered without running it.
    RESTORED = "restored"
    DONE = "done"


class Report(msgspec.Struct, frozen=True):
    """An outcome that has not been reported yet. Its time identifies it."""

    time_ns: int
    outcome: Outcome
    # It failed because time ran out, and might have worked on a less busy node.
    is_timeout: bool = False


class GpuClaim(msgspec.Struct, frozen=True):
    """A place in the GPUs' queue. Once it is granted, that memory does not count as free."""

    # Bytes, by the GPU's UUID.
    needs: dict[str, int]
    # On the monotonic clock. Only the claim of a start runs out.
    since: float = 0
    until: float = 0
    is_granted: bool = False
    # How much a cold start takes is not known.
    is_cold: bool = False
    # It gets only room that is free, and that nobody else wants.
    is_stopping: bool = False


class Loan(msgspec.Struct, frozen=True):
    """RAM that a container has beyond its limit, for a copy of its GPU memory."""

    size: int
    # What each raised limit is without any loan, by the path of its file.
    limits: dict[str, int]
    init: int
    # That of its processes before the loan.
    oom_score: int


class BadTransition(Exception):
    pass


class ContainerState(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    phase: Phase = Phase.CREATED
    undo: frozenset[Undo] = frozenset()
    # The directory of the snapshot that the container came from, or was captured into.
    snapshot: str = ""
    # When its restore was committed. 0 if it started cold.
    restored_at: float = 0
    # By how many seconds the kubelet is told that it started earlier than it did.
    head_start: float = 0
    post_start: PostStart = PostStart.DUE
    # On each of its GPUs: the memory that it used before its latest capture or sleep began.
    gpu_use: tuple[int, ...] = ()
    gpu_claim: GpuClaim | None = None
    loan: Loan | None = None
    # Whether the kubelet has begun to stop it. Noted only if it may sleep or be saved.
    is_stopping: bool = False
    # Whether it has written to its lineage's ledger, and whether its pod is going.
    has_claimed: bool = False
    is_disrupted: bool = False
    # The ids of its latest periodic save, and of one in place of a stop. Once that one is noted,
    # the container must never run again.
    last_save: str = ""
    final_save: str = ""
    # Whether its restore has gone on behind containerd's back, and has let any process run.
    has_detached: bool = False
    has_continued: bool = False
    # Whether a workload that uses the control directory has been told to go on.
    is_released: bool = False
    # Whether a worker has killed it. It may take a while to die.
    is_killed: bool = False
    reports: tuple[Report, ...] = ()

    @property
    def is_detached(self) -> bool:
        """Whether a restore is going on behind containerd's back."""
        return self.phase is Phase.RESTORING and Undo.DISCARD in self.undo

    @property
    def is_starting_on_gpu(self) -> bool:
        return self.gpu_claim is not None and self.gpu_claim.until > time.monotonic()

    def without_start_claim(self) -> "ContainerState":
        return replace(self, gpu_claim=None) if self.gpu_claim and self.gpu_claim.until else self

    def moved(self, to: Phase) -> "ContainerState":
        if to not in (*TRANSITIONS[self.phase], Phase.STOPPED):
            raise BadTransition(f"a container cannot go from {self.phase.value} to {to.value}")
        return replace(self, phase=to)

    def reporting(self, outcome: Outcome, is_timeout: bool = False) -> "ContainerState":
        latest = max((report.time_ns for report in self.reports), default=0)
        report = Report(max(time.time_ns(), latest + _APART), outcome, is_timeout)
        return replace(self, reports=(*self.reports, report))

    def ended(
        self, phases: tuple[Phase, ...], outcome: Outcome | None, is_timeout: bool = False
    ) -> "ContainerState":
        """End an operation that is in one of `phases`. Of all who try, only the first counts."""
        if self.phase not in phases:
            return self
        running = self.moved(Phase.RUNNING)
        if outcome and Undo.DISCARD in self.undo:
            outcome = replace(outcome, has_restarted=True)
        return running.reporting(outcome, is_timeout) if outcome else running

    def woken(self, *outcomes: Outcome) -> "ContainerState":
        phase = Phase.STOPPED if self.phase is Phase.STOPPED else Phase.RUNNING
        state = replace(self, phase=phase, undo=self.undo - {Undo.WAKE, Undo.PAGES}, gpu_claim=None)
        for outcome in outcomes:
            state = state.reporting(outcome)
        return state

    def committed(self, *outcomes: Outcome) -> "ContainerState":
        undo = self.undo - {Undo.DISCARD}
        state = replace(self.moved(Phase.VERIFYING), restored_at=time.time(), undo=undo)
        for outcome in outcomes:
            state = state.reporting(outcome)
        return state
