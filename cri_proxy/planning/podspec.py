"""What warmpod needs of a pod's spec that CRI does not carry."""

import re
from typing import Any

from warmpod.api.annotations import PREFIX, Annotations
from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.api.spelling import nearest
from warmpod.lifecycle.plan import LivenessProbes, Owner

Json = dict[str, Any]

# The probes whose failure gets a container killed.
_VITAL = ("livenessProbe", "startupProbe")
# Prometheus scrapes a pod that is not ready, too.
_METRICS = re.compile("metric|prom")


class PodSpec:
    def __init__(self, pod: Json) -> None:
        self._spec: Json = pod["spec"]
        self.names = [container["name"] for container in self._spec["containers"]]
        self._all: list[Json] = [*self._spec["containers"], *self._spec.get("initContainers", [])]
        self.service_account: str = self._spec.get("serviceAccountName", "")
        self.owner: Owner | SnapshotError = Owner()
        self.volumes: dict[str, Json] = {v["name"]: v for v in self._spec.get("volumes", [])}

    def require_owner(self) -> Owner:
        if isinstance(self.owner, SnapshotError):
            raise SnapshotError(self.owner.reason, self.owner.detail)
        return self.owner

    def container(self, name: str) -> Json:
        return next(container for container in self._all if container["name"] == name)

    @property
    def has_company(self) -> bool:
        """Whether more than one container runs at a time."""
        return len(self.names) > 1 or any(c.get("restartPolicy") == "Always" for c in self._all)

    def chosen(self, request: Annotations) -> list[str]:
        for name in request.containers:
            if name not in self.names:
                raise SnapshotError(
                    Reason.BAD_ANNOTATION,
                    f"{PREFIX}containers names {quoted(name)}, which is not one of the pod's"
                    f" ordinary containers; the nearest is {nearest(name, self.names)}",
                )
        with_gpu = [c["name"] for c in self._spec["containers"] if _wants_gpu(c)]
        return list(request.containers) or with_gpu or self.names[:1]

    def readiness(self, name: str) -> Probe | None:
        container = self.container(name)
        return _probe(container, "readinessProbe") or _probe(container, "startupProbe")

    def liveness(self, name: str, ready: Probe | None) -> LivenessProbes:
        own = self.container(name)
        probes = (_probe(container, kind) for container in self._all for kind in _VITAL)
        expected = [ready, *(_probe(container, "readinessProbe") for container in self._all)]
        declared = [port for container in self._all for port in container.get("ports", [])]
        ports = {p["containerPort"] for p in declared if _METRICS.search(p.get("name", ""))}
        ports |= {probe.port for probe in expected if probe and probe.port}
        hook = _pre_stop(own)
        return LivenessProbes(
            tuple(probe for probe in probes if probe and probe.port),
            served_ports=tuple(sorted(ports)),
            commands=_vital_commands([own]),
            nearby=_vital_commands([other for other in self._all if other is not own]),
            pre_stop=tuple(hook for hook in map(_pre_stop, self._all) if hook and hook.port),
            pre_stop_command=hook.command if hook else (),
        )

    def obstacle(self, name: str) -> str:
        if "postStart" in self.container(name).get("lifecycle", {}):
            return "a postStart hook, which would run a second time in a restored pod"
        if any("httpGet" in c.get("lifecycle", {}).get("postStart", {}) for c in self._all):
            return "an HTTP postStart hook, which could not reach a source pod"
        return ""


def _wants_gpu(container: Json) -> bool:
    resources = container.get("resources", {})
    limits = resources.get("limits", {})
    asked = any(name.startswith("nvidia.com/") and limits[name] != "0" for name in limits)
    return asked or bool(resources.get("claims"))


def _vital_commands(containers: list[Json]) -> tuple[tuple[str, ...], ...]:
    probes = (_probe(container, kind) for container in containers for kind in _VITAL)
    return tuple(probe.command for probe in probes if probe and probe.command)


def _pre_stop(container: Json) -> Probe | None:
    return _action(container, container.get("lifecycle", {}).get("preStop", {}))


def _probe(container: Json, kind: str) -> Probe | None:
    return _action(container, container.get(kind, {}))


def _action(container: Json, probe: Json) -> Probe | None:
    timeout = probe.get("timeoutSeconds", 1)
    if "exec" in probe:
        # runc needs part of a second that the kubelet would not count.
        return Probe(Protocol.EXEC, command=tuple(probe["exec"]["command"]), timeout=timeout + 1)
    action = probe.get("httpGet") or probe.get("tcpSocket") or probe.get("grpc")
    # A probe with a host of its own does not go to the pod, and warmpod goes nowhere else.
    if not action or action.get("host"):
        return None
    named = {port.get("name"): port["containerPort"] for port in container.get("ports", [])}
    port = named.get(action["port"], action["port"])
    if not isinstance(port, int):
        return None
    if "httpGet" not in probe:
        protocol = Protocol.GRPC if "grpc" in probe else Protocol.TCP
        return Probe(protocol, port, action.get("service") or "", timeout=timeout)
    return Probe(
        Protocol(action.get("scheme", "HTTP").lower()),
        port,
        "/" + action.get("path", "").removeprefix("/"),
        headers=tuple(
            (header["name"], header["value"]) for header in action.get("httpHeaders", [])
        ),
        timeout=timeout,
    )
