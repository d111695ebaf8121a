"""When a restore lets containerd's calls return, and goes on behind them."""

from warmpod.api.settings import Settings, allowing_for
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.lifecycle.plan import Container, Detach

# A restore that is expected to take longer than this detaches as soon as it can.
_LONG = 10
# How long the pod's other containers may have to wait for containerd's shim, and to be started.
_WITH_COMPANY = 1
_MARGIN = 1


def is_possible(pod: PodSpec | None, name: str) -> bool:
    """A detached restore that fails needs the kubelet to restart the container."""
    if pod is None:
        return False
    policy = pod.container(name).get("restartPolicy") or pod.spec.get("restartPolicy")
    return bool(policy != "Never")


def times(
    settings: Settings,
    container: Container,
    has_company: bool,
    size: int,
    expected: float,
    head_start: float,
    now: float,
    deadline: float,
) -> Detach:
    """Later is better for the container itself, so only others' needs bring the times forward.

    Until `create` returns, a failure costs no restart. Until `start` does, no probe can kill the
    container, and its start can still be reported early.
    """
    create = start = deadline - _MARGIN
    probes = {schedule.field for schedule in container.schedules}
    if expected > _LONG:
        create = now
    if has_company:
        create = min(create, now + _WITH_COMPANY)
        if "startupProbe" in probes or "livenessProbe" not in probes:
            start = min(start, now + max(_WITH_COMPANY, head_start))
    limit = now + expected + allowing_for(size, settings.restore.timeout)
    return Detach(create, start, max(limit, deadline))
