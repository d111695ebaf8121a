"""What warmpod needs of a pod's spec that CRI does not carry."""

import re
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from warmpod.api.annotations import PREFIX, Annotations
from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol, Schedule
from warmpod.api.spelling import nearest
from warmpod.kube import facts
from warmpod.kube.api import MIRROR_OF, Json, seconds_of
from warmpod.lifecycle.plan import LivenessProbes, Owner, Sleep

# The probes whose failure gets a container killed.
_VITAL = ("livenessProbe", "startupProbe")
_PROBES = ("readinessProbe", "startupProbe", "livenessProbe")
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"
_MAX_LABELS = 32
_MESHES = {"istio-proxy", "linkerd-proxy"}
# Prometheus scrapes a pod that is not ready, too.
_METRICS = re.compile("metric|prom")


class ReadySignal(NamedTuple):
    probe: Probe | None
    # If there are any, the container must also accept connections on one of these.
    ports: tuple[int, ...] = ()
    # For an event. Empty if the pod's author chose the signal.
    source: str = ""


class PodSpec:
    def __init__(self, pod: Json) -> None:
        self.spec: Json = pod["spec"]
        self._metadata: Json = pod.get("metadata", {})
        self.annotations: dict[str, str] = self._metadata.get("annotations", {})
        self.names = [container["name"] for container in self.spec["containers"]]
        first: list[Json] = self.spec.get("initContainers", [])
        self._all: list[Json] = [*self.spec["containers"], *first]
        self._sidecars = [c for c in first if c.get("restartPolicy") == "Always"]
        self.service_account: str = self.spec.get("serviceAccountName", "")
        self.owner: Owner | SnapshotError = Owner()
        self.volumes: dict[str, Json] = {v["name"]: v for v in self.spec.get("volumes", [])}

    def require_owner(self) -> Owner:
        if isinstance(self.owner, SnapshotError):
            raise SnapshotError(self.owner.reason, self.owner.detail)
        return self.owner

    def container(self, name: str) -> Json:
        return next(container for container in self._all if container["name"] == name)

    @property
    def token_audiences(self) -> list[str]:
        projected = (volume.get("projected", {}) for volume in self.volumes.values())
        sources = (source for volume in projected for source in volume.get("sources") or [])
        tokens = (source.get("serviceAccountToken") for source in sources)
        return [token.get("audience", "") for token in tokens if token]

    @property
    def has_company(self) -> bool:
        """Whether more than one container runs at a time."""
        return len(self.names) + len(self._sidecars) > 1

    def chosen(self, request: Annotations) -> list[str]:
        for name in request.containers:
            if name not in self.names:
                raise SnapshotError(
                    Reason.BAD_ANNOTATION,
                    f"{PREFIX}containers names {quoted(name)}, which is not one of the pod's"
                    f" ordinary containers; the nearest is {nearest(name, self.names)}",
                )
        with_gpu = [c["name"] for c in self.spec["containers"] if _wants_gpu(c)]
        default = self.annotations.get(_DEFAULT_CONTAINER, "").strip()
        return (
            list(request.containers)
            or with_gpu
            or [default if default in self.names else min(self.names, key=_MESHES.__contains__)]
        )

    @property
    def is_static(self) -> bool:
        return MIRROR_OF in self.annotations

    @property
    def controller_reference(self) -> Json:
        """Empty for a bare pod, and for the mirror of a static one."""
        owners = self._metadata.get("ownerReferences", [])
        return next((o for o in owners if o.get("controller") and o["kind"] != "Node"), {})

    @property
    def controller(self) -> str:
        """The same for all pods of a workload, through its rollouts. Empty for a bare pod."""
        if not (owner := self.controller_reference):
            return ""
        kind, name, labels = owner["kind"], owner["name"], self._metadata.get("labels", {})
        if kind == "ReplicaSet" and "pod-template-hash" in labels:
            return f"Deployment/{name.removesuffix('-' + labels['pod-template-hash'])}"
        # A CronJob names each of its Jobs after the minute that it is due.
        return f"{kind}/{re.sub(r'-[0-9]{8,}$', '', name) if kind == 'Job' else name}"

    @property
    def revision(self) -> str:
        """Controllers label a pod with a hash of its template. A Job's cannot change."""
        hashes = facts.template_hashes(self._metadata.get("labels", {}))
        return " ".join(filter(None, (*hashes, self.annotations.get(_RESTARTED_AT))))

    @property
    def created(self) -> float:
        return seconds_of(self._metadata["creationTimestamp"])

    @property
    def restarted_at(self) -> float:
        with suppress(KeyError, ValueError):
            written = self._metadata["annotations"][_RESTARTED_AT]
            return datetime.fromisoformat(written.replace("Z", "+00:00")).timestamp()
        return 0

    @property
    def labels(self) -> dict[str, str]:
        """Those that are kept with its snapshots and figures, for selecting them."""
        return dict(sorted(self._metadata.get("labels", {}).items())[:_MAX_LABELS])

    def others(self, name: str) -> list[Json]:
        """The containers that run beside this one."""
        return [c for c in (*self.spec["containers"], *self._sidecars) if c["name"] != name]

    def schedules(self, name: str) -> tuple[Schedule, ...]:
        own = self.container(name)
        return tuple(
            Schedule(
                kind,
                _probe(own, kind),
                own[kind].get("initialDelaySeconds", 0),
                own[kind].get("periodSeconds") or 10,
                own[kind].get("successThreshold") or 1,
            )
            for kind in _PROBES
            if kind in own
        )

    def post_start(self, name: str) -> tuple[str, ...]:
        hook = self.container(name).get("lifecycle", {}).get("postStart", {})
        return tuple(hook.get("exec", {}).get("command", ()))

    def ready_signal(self, name: str, request: Annotations) -> ReadySignal:
        if chosen := request.ready or self.readiness(name):
            return ReadySignal(chosen)
        own = self.container(name)
        declared = _tcp_ports(own)
        ports = tuple(n for n, label in declared.items() if not _METRICS.search(label))
        ports = ports or tuple(declared)
        if probe := _probe(own, "livenessProbe"):
            return ReadySignal(probe, () if probe.port else ports, "its liveness probe")
        # A sidecar's command runs in the sidecar. Its probe may say nothing of this container.
        nearby = ((c, kind, _probe(c, kind)) for kind in _PROBES for c in self.others(name))
        for other, kind, probe in nearby:
            if probe and probe.port and (ports or kind == "readinessProbe"):
                source = f"the {kind.removesuffix('Probe')} probe of container {other['name']}"
                return ReadySignal(probe, ports, source)
        if not ports:
            return ReadySignal(None)
        source = f"its declared port {' or '.join(map(str, ports))}"
        return ReadySignal(Probe(Protocol.PORT), ports, source)

    def readiness(self, name: str) -> Probe | None:
        container = self.container(name)
        return _probe(container, "readinessProbe") or _probe(container, "startupProbe")

    def sleep(self, name: str, request: Annotations) -> Sleep:
        own = self.container(name)
        written = [(c, kind) for c in (own, *self.others(name)) for kind in _PROBES]
        every = [(c, probe, c[kind]) for c, kind in written if (probe := _probe(c, kind))]
        network = [(probe, how) for _, probe, how in every if probe.port]
        probed = (probe.port for c, probe, _ in every if c is own and probe.port)
        return Sleep(
            after=request.sleep_after,
            depth=request.sleep_to,
            probes=tuple(probe for probe, _ in network),
            periods=tuple(how.get("periodSeconds") or 10 for _, how in network),
            commands=tuple(probe.command for c, probe, _ in every if c is own and probe.command),
            nearby=tuple(probe.command for c, probe, _ in every if c is not own and probe.command),
            ports=tuple({*_tcp_ports(own), *probed}),
            metrics_path=self.annotations.get("prometheus.io/path", ""),
        )

    def liveness(self, name: str, ready: ReadySignal) -> LivenessProbes:
        own = self.container(name)
        probes = (_probe(container, kind) for container in self._all for kind in _VITAL)
        expected = [ready.probe, *(_probe(container, "readinessProbe") for container in self._all)]
        declared = [port for container in self._all for port in container.get("ports", [])]
        ports = {p["containerPort"] for p in declared if _METRICS.search(p.get("name", ""))}
        ports |= {probe.port for probe in expected if probe and probe.port}
        running = [own, *self.others(name)]
        holders = ("readinessProbe", "startupProbe")
        if is_exposed := bool(ready.source) and not any(k in c for c in running for k in holders):
            ports.update(*map(_tcp_ports, running))
        ports.update(ready.ports)
        if (scraped := self.annotations.get("prometheus.io/port", "")).isdecimal():
            ports.update({int(scraped)} & {*range(1, 65536)})
        if _MESHES & {container["name"] for container in self._all}:
            # A mesh points the probes at its own port, and may hide which ports the pod serves.
            ports.update(*map(_tcp_ports, running))
        hook, vital = _pre_stop(own), tuple(probe for probe in probes if probe and probe.port)
        return LivenessProbes(
            vital,
            others=tuple(p for p in vital if p not in (_probe(own, kind) for kind in _VITAL)),
            is_exposed=is_exposed,
            served_ports=tuple(sorted(ports)),
            commands=_vital_commands([own]),
            nearby=_vital_commands([other for other in self._all if other is not own]),
            pre_stop=tuple(hook for hook in map(_pre_stop, self._all) if hook and hook.port),
            pre_stop_command=hook.command if hook else (),
        )


def _wants_gpu(container: Json) -> bool:
    resources = container.get("resources", {})
    limits = resources.get("limits", {})
    asked = any(name.startswith("nvidia.com/") and str(limits[name]) != "0" for name in limits)
    return asked or bool(resources.get("claims"))


def _tcp_ports(container: Json) -> dict[int, str]:
    """With their names."""
    ports = (port for port in container.get("ports", []) if port.get("protocol", "TCP") == "TCP")
    return {port["containerPort"]: port.get("name", "") for port in ports}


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
        return Probe(
            Protocol.EXEC, command=tuple(probe["exec"].get("command", ())), timeout=timeout + 1
        )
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
