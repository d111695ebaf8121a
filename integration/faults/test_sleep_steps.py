"""Faults at each step of a sleep and a wake. A pod is right, or is restarted with an event."""

import signal

import pytest

from integration import cluster, gpus, sleeping
from integration.faults import rig
from integration.faults.breakpoints import SLEEP, WAKE
from integration.gpus import column

# At these steps only the worker has the container's memory.
ON_DISK = ("asleep", "wake-memory")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("fault", ["kill-worker", "kill-proxy", "delete-pod", "stop-worker"])
def test_fault_at_each_step_of_a_sleep(namespace, driver_faults, fault):
    template = gpus.on_gpus(annotations=sleeping.annotations("1h", "disk"))
    with rig.breakpoints() as orders:
        pods = dict(
            zip(SLEEP + WAKE, namespace.start_many(template, len(SLEEP + WAKE)), strict=True)
        )
        right = {step: column(pod.ready(), "bytes") for step, pod in pods.items()}
        for step, pod in pods.items():
            (orders / f"stop-{pod.name}").write_text(step)
            both = f"warmpod sleep {pod}; warmpod wake {pod}"
            cluster.run("sh", "-c", f"({both}) >/dev/null 2>&1 &")
            cluster.wait_for((orders / f"at-{pod.name}").exists, pod.story)
        workers = [(orders / f"at-{pod.name}").read_text() for pod in pods.values()]
        if fault == "kill-proxy":
            cluster.restart("warmpod", signal.SIGKILL)
        elif fault == "delete-pod":
            cluster.kubectl("-n", namespace.name, "delete", "pods", "--all", "--wait=false")
        else:
            cluster.run("kill", "-KILL" if fault == "kill-worker" else "-STOP", *workers)

    for step, pod in pods.items():
        if fault == "delete-pod":
            cluster.wait_for(lambda pod=pod: "kind" not in pod.read(), pod.story)
        elif step in ON_DISK and fault != "kill-proxy":
            pod.event("WakeFailed")
            assert pod.ready(restarts=1).get("/devices")
        else:
            cluster.wait_for(lambda pod=pod: sleeping.phase(pod) == "Running", pod.story)
            assert (column(pod, "bytes"), pod.restarts) == (right[step], 0), step
    cluster.wait_for(lambda: not rig.tables(), "open gates")
