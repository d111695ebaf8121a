"""Whether a pod gains by waiting for the snapshot that another pod's capture will make.

The other pod started `age` seconds ago. So however long a cold start takes, waiting wins if the
capture and the restore take less than that. The risk is that the kubelet's call ends first.
"""

from typing import NamedTuple

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.snapshot.manifest import Manifest

# In seconds: the least that a capture and a restore take, and what a shared store adds.
_OVERHEAD, _TRANSFER = 5, 4
# If nothing says how long a cold start takes, a pod waits for this many times the other's age.
_STAKE = 3


class Rival(NamedTuple):
    """A capture in progress. Times are in seconds."""

    age: float
    # How long its container took to get ready. None if it is not known to be ready.
    cold_start: float | None = None
    is_remote: bool = False


class CaptureInProgress(SnapshotError):
    def __init__(self, detail: str, rival: Rival) -> None:
        super().__init__(Reason.CAPTURE_IN_PROGRESS, detail)
        self.rival = rival


def patience(rival: Rival, earlier: Manifest | None, most: float) -> float:
    """How long to wait, at `most`. `earlier` is the workload's last snapshot, if it has one."""
    overhead = max(_OVERHEAD, 2 * earlier.pause_seconds if earlier else 0)
    overhead += _TRANSFER if rival.is_remote else 0
    if rival.cold_start is not None:
        # Only the publishing is left, and a pod that waits longer than a cold start has lost.
        return min(most, rival.cold_start) if rival.cold_start > overhead / 2 else 0
    if rival.age <= overhead:
        return 0
    if earlier is None or not earlier.cold_start_seconds:
        return min(most, _STAKE * rival.age)
    is_in_reach = earlier.cold_start_seconds - rival.age + overhead <= most
    return min(most, max(earlier.cold_start_seconds, rival.age)) if is_in_reach else 0
