"""Put together all that is known of a container that is about to start, and make its key."""

import os
from dataclasses import dataclass
from typing import Any

import msgspec

from cri_proxy import environment, mounts, node
from cri_proxy.origin import Origin, require_support
from cri_proxy.podspec import PodSpec
from gpu import devices
from gpu.client import Driver
from warmpod import guest_files, key, oci
from warmpod.annotations import Request
from warmpod.host import Gpu
from warmpod.plan import Capture, Container, Plan, Watch
from warmpod.probes import Protocol
from warmpod.settings import Settings

DEFAULT_CONTROL_DIR = "/snapshot-control"
_INVENTORY_TIMEOUT = 15


@dataclass(frozen=True)
class Subject:
    """One container, as the kubelet, containerd and the API server describe it."""

    id: str
    origin: Origin
    request: Request
    spec: dict[str, Any]
    addresses: tuple[str, ...]
    image_name: str
    pod: PodSpec | None

    @property
    def variables(self) -> dict[str, str]:
        return oci.environment(self.spec)

    @property
    def paths(self) -> list[str]:
        nodes = [device["path"] for device in self.spec["linux"].get("devices", [])]
        return nodes + [mount["destination"] for mount in self.spec.get("mounts", [])]


def cold(subject: Subject, settings: Settings) -> Plan:
    """The least that the shim needs. Nothing here can fail."""
    origin, request, pod = subject.origin, subject.request, subject.pod
    own_probe = pod.readiness(origin.name) if pod else None
    ready = request.ready or own_probe
    uses_control_dir = ready is not None and ready.protocol is Protocol.CONTROL_DIR
    container = Container(
        id=subject.id,
        name=origin.name,
        pod=origin.pod,
        attempt=origin.attempt,
        addresses=subject.addresses,
        control_dir=_control_dir(subject.variables) if uses_control_dir else "",
        ready=ready,
        probation=own_probe or (None if uses_control_dir else ready),
        before_capture=request.before_capture,
        after_restore=request.after_restore,
    )
    volumes = mounts.volumes(subject.spec, container, devices.gpu_paths(subject.paths))
    return Plan(
        settings=settings,
        container=msgspec.structs.replace(container, volumes=volumes),
        watch=pod.watch(ready) if pod else Watch(any_path=True),
        ignore_paths=request.ignore_paths,
    )


def with_gpus(subject: Subject, plan: Plan) -> Plan:
    gpus, driver = _gpus(subject, plan.settings)
    container = msgspec.structs.replace(plan.container, gpus=gpus)
    return msgspec.structs.replace(plan, container=container, host=node.host(gpus, driver))


def with_key(subject: Subject, plan: Plan, secret: bytes) -> Plan:
    """A plan that could capture. It reads the container's ConfigMaps and Secrets."""
    origin, request, pod, container = subject.origin, subject.request, subject.pod, plan.container
    require_support(_obstacle(subject))
    written = pod.container(origin.name) if pod else {}
    hints = {origin.pod.name: "metadata.name", origin.pod.uid: "metadata.uid"}
    parts = environment.split(
        subject.variables,
        written.get("env", []) if pod else None,
        hints | dict.fromkeys(subject.addresses, "status.podIP"),
        request.ignore_env,
        bool(container.gpus),
    )
    process, words = subject.spec["process"], written.get("command", []) + written.get("args", [])
    arguments = environment.command(process["args"], words, parts, request.ignore_env)
    config = mounts.config(container, pod, request.ignore_paths)
    workload = key.Workload(
        namespace=origin.pod.namespace,
        container=origin.name,
        image=origin.image,
        service_account=pod.service_account if pod else "",
        request=request,
        spec={**subject.spec, "process": {**process, "args": arguments}},
        sysctls=origin.sysctls,
        environment=parts.workload,
        volumes=container.volumes,
        config_files=config.files,
        gpu_paths=devices.gpu_paths(subject.paths),
        gpu_count=len(container.gpus),
        guest=guest_files.version(),
    )
    fields = key.build(workload, secret)
    capture = Capture(
        image=subject.image_name,
        warmup=request.warmup,
        per_pod_files=config.per_pod,
        tokens=config.tokens,
        downward_env=parts.downward,
    )
    return msgspec.structs.replace(
        plan,
        container=msgspec.structs.replace(container, identity=parts.identity),
        key=fields,
        workload=key.digest(fields),
        capture=capture,
    )


def _control_dir(variables: dict[str, str]) -> str:
    given = variables.get("SNAPSHOT_CONTROL_DIR") or variables.get("DYN_SNAPSHOT_CONTROL_DIR", "")
    is_usable = given.startswith("/") and os.path.normpath(given).strip("/")
    return os.path.normpath(given) if is_usable else DEFAULT_CONTROL_DIR


def _gpus(subject: Subject, settings: Settings) -> tuple[tuple[Gpu, ...], str]:
    if not devices.is_requested(subject.paths, subject.variables):
        return (), ""
    with Driver(min(settings.gpu_timeout, _INVENTORY_TIMEOUT), settings.gpu_socket) as driver:
        inventory = driver.inventory()
    gpus = devices.assigned(subject.paths, subject.variables, inventory)
    return gpus, inventory.driver if gpus else ""


def _obstacle(subject: Subject) -> str:
    if subject.spec["process"].get("selinuxLabel"):
        return "SELinux labels, which differ from pod to pod"
    in_spec = subject.pod.obstacle(subject.origin.name) if subject.pod else ""
    return subject.origin.unsupported or in_spec
