"""Find out whether a restored container gets ready."""

import functools

from warmpod.api.errors import SnapshotError
from warmpod.lifecycle import messages, steps
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.linux import processes
from warmpod.shim.net import readiness
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.prober import Prober
from warmpod.shim.oci.runc import Runc
from warmpod.shim.supervision import Supervision


def main(folder: StateDir, supervision: Supervision) -> None:
    done = messages.Done()
    try:
        try:
            _wait(folder, supervision)
        except (FileNotFoundError, ProcessLookupError):
            # The container may have been removed already, and its plan with it.
            raise readiness.exited() from None
    except SnapshotError as failure:
        done = messages.Done(failure.reason, failure.detail)
    supervision.say(done)


def _wait(folder: StateDir, supervision: Supervision) -> None:
    job = supervision.receive(messages.HealthCheck)
    steps.begin(Step.HEALTH_CHECK, job.seconds + job.probe.timeout)
    container = folder.read_plan().container
    with PodNetwork(processes.namespace(job.init, "net")) as pod:
        prober = Prober(pod, Runc(folder), container.addresses)
        check = functools.partial(prober.check, job.probe)
        readiness.wait(job.probe, check, job.init, supervision, job.seconds)
