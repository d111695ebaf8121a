"""Find out whether a restored container gets ready. Reports an outcome only if it does not."""

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event
from warmpod.lifecycle.plan import StateDir
from warmpod.linux import processes
from warmpod.shim.line import Line
from warmpod.shim.net import readiness
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.prober import Prober
from warmpod.shim.oci.runc import Runc


def main(folder: StateDir, pid: str, seconds: str) -> int:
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
    except SnapshotError as failure:
        line.report(failure.outcome(Event.SET_ASIDE))
    return 0
