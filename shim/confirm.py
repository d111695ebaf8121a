"""Find out whether a restored container gets ready. Reports an outcome only if it does not."""

from warmpod.errors import Refusal
from warmpod.plan import Folder
from warmpod.reasons import Event
from warmpod.shim.line import Line
from warmpod.shim.network import readiness
from warmpod.shim.network.pod_network import PodNetwork
from warmpod.shim.network.prober import Prober
from warmpod.shim.runtime import processes
from warmpod.shim.runtime.runc import Runc


def main(folder: Folder, pid: str, seconds: str) -> int:
    line, init = Line(), int(pid)
    try:
        # The container may have been removed already, and its plan with it.
        container = folder.read_plan().container
        assert container.probation
        with PodNetwork(processes.namespace(init, "net")) as pod:
            prober = Prober(pod, Runc(folder), container.addresses)
            readiness.wait(container, container.probation, init, prober, line, float(seconds))
    except (FileNotFoundError, ProcessLookupError):
        line.report(readiness.exited().outcome(Event.SET_ASIDE))
    except Refusal as refusal:
        line.report(refusal.outcome(Event.SET_ASIDE))
    return 0
