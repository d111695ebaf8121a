"""Which pod may go on from a save. Nothing here acts.

A container and those that take its place form a lineage. Each lineage has a ledger, whose entries
are numbered, and each number can be written only once. So of two nodes that race, one loses.
"""

from enum import Enum

import msgspec

FORMAT = 1


class Stage(Enum):
    RUNNING = "running"
    SAVING = "saving"
    ENDED = "ended"


class LedgerEntry(msgspec.Struct, frozen=True, kw_only=True):
    """Only the latest counts. Times are on the wall clock."""

    format: int = FORMAT
    number: int = 0
    time: float = 0
    # The id of the container that wrote it, and its pod's UID and time of creation.
    holder: str
    pod: str
    pod_created: float = 0
    stage: Stage
    # The id of the save that the next container gets. Until the end, only a periodic one.
    save: str = ""
    # The holder writes again before this time, unless its node has died. 0 if it need not.
    until: float = 0
    # Seconds from its pod's deletion until its node would have begun a save.
    notice: float = 0


def is_outlived(latest: LedgerEntry | None, pod_created: float) -> bool:
    """A node that was cut off can still restart a pod that Kubernetes has long replaced."""
    return latest is not None and latest.pod_created > pod_created


def is_worth_waiting(latest: LedgerEntry | None, pod: str, now: float, waited: float) -> bool:
    """Whether the holder may yet hand a save over. `pod` is the UID of the one that asks."""
    if latest is None or latest.stage is Stage.ENDED:
        return False
    if latest.stage is Stage.SAVING:
        return now < latest.until
    if latest.pod == pod:
        return False
    if not latest.until:
        # A Job makes the next pod at once, and a node cannot read the pods of another.
        return waited < latest.notice
    # One that keeps writing is not being saved. It ends itself once it has been replaced.
    return now < latest.until and waited < latest.notice + latest.until - latest.time


def inheritance(latest: LedgerEntry | None, pod: str, now: float, has_run_here: bool) -> str:
    """The id of the save that a pod gets by writing the next entry, if any."""
    if latest is None:
        return ""
    if latest.stage is Stage.ENDED:
        return latest.save
    if latest.pod == pod:
        # Its container has crashed, unless the node was rebooted and has forgotten the pod.
        return "" if has_run_here else latest.save
    return latest.save if now >= latest.until else ""
