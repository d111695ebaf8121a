"""What follows from each reason for a failure. Nothing else in warmpod sorts reasons."""

from enum import Enum, auto
from typing import NamedTuple

from warmpod.api.events import Reason

# How many different pods must fail with Blame.IF_REPEATED to set a snapshot aside.
FAILED_PODS = 3
# How many restored containers in a row must crash after they were ready to do so.
CRASHES = 2


class Blame(Enum):
    """Whether a failed restore counts against its snapshot."""

    SNAPSHOT = auto()
    IF_REPEATED = auto()
    NOBODY = auto()


class AfterMiss(Enum):
    # Ask the shared store, if there is one, whether this node is the one to capture.
    CAPTURE = auto()
    # The shared store cannot be asked.
    CAPTURE_WITHOUT_LEASE = auto()
    # The snapshot exists, and could not be had in time.
    JUST_START = auto()


class Policy(NamedTuple):
    restore: Blame = Blame.SNAPSHOT
    # Whether a failed capture counts against the workload, which then backs off.
    blames_workload: bool = True
    miss: AfterMiss = AfterMiss.CAPTURE
    retries_push: bool = False


_PASSING = Policy(Blame.NOBODY, False, AfterMiss.JUST_START, retries_push=True)
_NO_STORE = Policy(Blame.NOBODY, miss=AfterMiss.CAPTURE_WITHOUT_LEASE, retries_push=True)
_TABLE = {
    Reason.INTERRUPTED: _PASSING,
    Reason.DISK_FULL: _PASSING,
    Reason.STORE_UNAVAILABLE: _NO_STORE,
    Reason.NODE_NOT_SET_UP: _NO_STORE,
    Reason.FETCH_TOO_SLOW: Policy(Blame.NOBODY, miss=AfterMiss.JUST_START),
    # After a miss, a capture would find the same.
    Reason.UNSAFE: Policy(miss=AfterMiss.JUST_START),
    Reason.FILES_CHANGED: Policy(Blame.NOBODY),
    Reason.GPU_FULL: Policy(Blame.NOBODY),
    Reason.HOST_DIFFERS: Policy(Blame.NOBODY),
    Reason.MEMORY_LIMIT: Policy(Blame.NOBODY),
    Reason.NO_SNAPSHOT: Policy(Blame.NOBODY),
    Reason.SNAPSHOT_UNUSABLE: Policy(Blame.NOBODY),
    Reason.GPU_FAILED: Policy(Blame.IF_REPEATED),
    Reason.GPU_STUCK: Policy(Blame.IF_REPEATED),
    # The fault may be that of one GPU.
    Reason.ANSWER_DIFFERS: Policy(Blame.IF_REPEATED),
    Reason.INTERNAL_ERROR: Policy(Blame.IF_REPEATED),
}


def of(reason: Reason | None, is_timeout: bool = False) -> Policy:
    policy = _TABLE.get(reason, Policy()) if reason else Policy(Blame.NOBODY, False)
    if is_timeout and policy.restore is Blame.SNAPSHOT:
        return policy._replace(restore=Blame.IF_REPEATED)
    return policy
