"""What a supervisor and its workers say to each other. Closing the channel cancels the worker."""

import msgspec

from warmpod.api.events import Reason
from warmpod.api.probes import Probe
from warmpod.lifecycle.steps import Step

# A worker sends a message at least this often, in seconds.
HEARTBEAT = 1


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Alive(_Message, frozen=True):
    pass


class Progress(_Message, frozen=True):
    step: Step
    # How long the worker may take from now. With 0, its last deadline still holds.
    seconds: float = 0


class Listening(_Message, frozen=True):
    """The container may be started."""


class MayPause(_Message, frozen=True):
    """From the answer until Resumed, the proxy answers the pod's exec probes."""


class MayFreeze(_Message, frozen=True):
    """From the answer until Thawed, the capture has one of the node's few slots for a dump."""


class Thawed(_Message, frozen=True):
    pass


class Resumed(_Message, frozen=True):
    pass


class MayPublish(_Message, frozen=True):
    pass


class Staged(_Message, frozen=True):
    """A save has been dumped, and its packs will appear in this directory."""

    path: str


class MayEnd(_Message, frozen=True):
    """Answered once the save has been uploaded. The worker then ends the container."""


class Terminating(_Message, frozen=True):
    """The kubelet's HTTP lifecycle hook has arrived, and is waiting at the gate."""


class Done(_Message, frozen=True):
    """The last message. A capture's outcome is in the state record, and not here."""

    reason: Reason | None = None
    detail: str = ""


class HealthCheck(_Message, frozen=True):
    """A job. The other jobs are a CapturePlan and a CheckpointRequest."""

    probe: Probe
    init: int
    seconds: float


class Proceed(_Message, frozen=True):
    """The supervisor's answer to a Question."""


Question = MayPause | MayFreeze | MayPublish | MayEnd
FromWorker = (
    Alive | Progress | Listening | Question | Thawed | Resumed | Staged | Terminating | Done
)
