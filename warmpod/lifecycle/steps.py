"""The named steps of captures, restores, sleeps and transfers.

A worker announces each step as it begins. The announcement goes to the container's log and to the
supervisor, which enforces the step's time limit. The fault tests stop workers at these names.
"""

from collections.abc import Callable
from enum import Enum


class Step(Enum):
    CREATE = "create"
    ROLLBACK = "rollback"
    RECOVER = "recover"
    HEALTH_CHECK = "health-check"
    RELEASE = "release"

    WAIT_READY = "wait-ready"
    HOOKS = "hooks"
    REHEARSE = "rehearse"
    SURVEY = "survey"
    GPU_SURVEY = "gpu-survey"
    GPU_LOCK = "gpu-lock"
    GPU_CHECKPOINT = "gpu-checkpoint"
    FREEZE = "freeze"
    DUMP = "dump"
    DUMP_PAGES = "dump-pages"
    SAVE_FILES = "save-files"
    RESUME = "resume"
    GPU_RESUME = "gpu-resume"
    PACK = "pack"
    TRIAL = "trial"
    PUBLISH = "publish"
    HAND_OVER = "hand-over"

    RESTORE_FILES = "restore-files"
    RESTORE_PROCESSES = "restore-processes"
    RESTORE_MEMORY = "restore-memory"
    RESTORE_GPU = "restore-gpu"
    RESTORE_HOOKS = "restore-hooks"
    COMMITTED = "committed"

    SLEEP_BEGIN = "sleep-begin"
    SLEEP_GPU = "sleep-gpu"
    SLEEP_SAVE = "sleep-save"
    ASLEEP = "asleep"
    WAKE_MEMORY = "wake-memory"
    TAKE_TURN = "take-turn"
    WAKE_GPU = "wake-gpu"

    PUSH_BLOB = "push-blob"
    PUSH_REF = "push-ref"
    PULL_BLOB = "pull-blob"
    PULL_MANIFEST = "pull-manifest"


Listener = Callable[[Step, float], None]

# A worker process adds its own when it starts.
listeners: list[Listener] = []


def begin(step: Step, seconds: float = 0) -> None:
    """`seconds` replaces the worker's deadline. With 0, the last deadline still holds."""
    for listener in listeners:
        listener(step, seconds)
