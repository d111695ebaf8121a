"""Tell the annotated pods that were started before warmpod why nothing happened for them."""

from warmpod.api import annotations
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.clients.containerd import Containerd
from warmpod.cri_proxy.serving import handlers
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.lifecycle import history
from warmpod.lifecycle.plan import Pod

_READY = 0
_OUTCOME = Outcome(
    Event.MISS,
    "the pod was started before warmpod was set up on this node; replace the pod, and give new"
    " nodes the chart's startup taint",
    Reason.NODE_NOT_SET_UP,
)


async def report(settings: Settings, containerd: Containerd, reporter: Reporter) -> None:
    reply = await containerd.ask("ListPodSandbox", cri.ListContainersRequest(), patient=True)
    for sandbox in cri.ListPodSandboxResponse.FromString(reply).items:
        pod = Pod(sandbox.metadata.namespace, sandbox.metadata.name, sandbox.metadata.uid)
        is_missed = sandbox.state == _READY and not handlers.is_ours(sandbox.runtime_handler)
        if is_missed and annotations.read(sandbox.annotations)[0] and not history.of(settings, pod):
            reporter.report(pod, "", _OUTCOME)
