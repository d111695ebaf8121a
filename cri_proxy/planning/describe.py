"""Put together all that is known of a container that is about to start, and make its key."""

import dataclasses
import os
from typing import Any

import msgspec

from warmpod.api.annotations import Annotations
from warmpod.api.probes import Protocol
from warmpod.api.settings import Settings
from warmpod.cri_proxy.planning import environment, injection, mounts, node
from warmpod.cri_proxy.planning.create_record import CreateRecord, require_support
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.gpu import devices, job, support, toolkit
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import JOB_VARIABLE, Inventory
from warmpod.lifecycle.plan import CaptureOptions, Container, LivenessProbes, Plan, Pod, StateDir
from warmpod.linux import oci
from warmpod.snapshot import fingerprint, guest_files
from warmpod.snapshot.host import GpuSharing, Host

DEFAULT_CONTROL_DIR = "/snapshot-control"
_INVENTORY_TIMEOUT = 15
_HINTS = ("name", "image", "command", "args", "env", "envFrom", "resources")


@dataclasses.dataclass(frozen=True)
class ContainerInfo:
    """One container, as the kubelet, containerd and the API server describe it."""

    id: str
    origin: CreateRecord
    request: Annotations
    spec: dict[str, Any]
    addresses: tuple[str, ...]
    image_name: str
    pod: PodSpec | None
    # The program behind the wrapper, if the node has more than plain ones.
    runtime: str = ""

    @property
    def variables(self) -> dict[str, str]:
        return oci.environment(self.spec)

    @property
    def vital_commands(self) -> tuple[tuple[str, ...], ...] | None:
        return self.pod.vital_commands(self.origin.name) if self.pod else None

    @property
    def paths(self) -> list[str]:
        return oci.paths(self.spec)


def cold(subject: ContainerInfo, settings: Settings) -> Plan:
    """The least that the shim needs. Nothing here can fail."""
    origin, request, pod = subject.origin, subject.request, subject.pod
    own_probe = pod.readiness(origin.name) if pod else None
    ready = request.ready or own_probe
    uses_control_dir = ready is not None and ready.protocol is Protocol.CONTROL_DIR
    # Before the annotation, this was how a pod said that its processes share nothing.
    refuses_job = subject.variables.get(JOB_VARIABLE) == ""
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
        gpu_sharing=request.gpu_sharing or (GpuSharing.NONE if refuses_job else None),
    )
    volumes = mounts.volumes(subject.spec, container, devices.gpu_paths(subject.paths))
    return Plan(
        settings=settings,
        container=msgspec.structs.replace(container, volumes=volumes),
        watch=pod.watch(ready) if pod else LivenessProbes(any_path=True),
        ignore_paths=request.ignore_paths,
    )


def injected(subject: ContainerInfo, folder: StateDir) -> ContainerInfo:
    spec = subject.spec
    if toolkit.is_nvidias(subject.runtime):
        spec = injection.edited(subject.runtime, spec, folder)
    asked = subject.variables.get(devices.VISIBLE_DEVICES, "") not in ("", "none", "void")
    mounted = any(map(devices.REQUEST_MOUNT.fullmatch, subject.paths))
    injection.require_visible_edits(spec, asked or mounted)
    return dataclasses.replace(subject, spec=spec)


def with_gpus(subject: ContainerInfo, plan: Plan) -> Plan:
    found = inventory(plan.settings) if devices.nodes(subject.paths) else Inventory()
    own = devices.assigned(subject.paths, found)
    if own:
        support.require_devices(found.driver, own, subject.paths, subject.variables)
    gpus = tuple(device.gpu for device in own)
    wants_job = JOB_VARIABLE not in subject.variables and (
        plan.container.gpu_sharing is not GpuSharing.NONE
    )
    has_job = wants_job and job.is_possible(found.driver, plan.settings.gpu.driver_root)
    container = msgspec.structs.replace(plan.container, gpus=gpus, has_cuda_job=has_job)
    return msgspec.structs.replace(plan, container=container, host=node.host(gpus, found.driver))


def with_key(subject: ContainerInfo, plan: Plan, secret: bytes) -> Plan:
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
    workload = fingerprint.Workload(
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
        driver_nodes=devices.driver_nodes(subject.paths),
        has_cuda_job=container.has_cuda_job,
        guest=guest_files.PROTOCOL,
    )
    fields = fingerprint.build(workload, secret)
    capture = CaptureOptions(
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
        workload=fingerprint.digest(fields),
        portable_key=fingerprint.portable(workload),
        former_fields=fingerprint.former_fields(workload),
        hint=hint(origin.pod, origin.name, pod, request, plan.host) if pod else "",
        capture=capture,
    )


def hint(pod: Pod, name: str, spec: PodSpec, request: Annotations, host: Host | None) -> str:
    """What replicas have in common that is known as soon as a pod arrives. Not their GPUs."""
    written = spec.container(name)
    parts = {part: written.get(part) for part in _HINTS}
    parts |= {"namespace": pod.namespace, "owner": spec.require_owner().uid}
    machine = host and (host.architecture, host.cpu_features, host.kernel, host.criu)
    return fingerprint.digest(parts | {"version": request.version, "host": machine})


def _control_dir(variables: dict[str, str]) -> str:
    given = variables.get("SNAPSHOT_CONTROL_DIR") or variables.get("DYN_SNAPSHOT_CONTROL_DIR", "")
    is_usable = given.startswith("/") and os.path.normpath(given).strip("/")
    return os.path.normpath(given) if is_usable else DEFAULT_CONTROL_DIR


def inventory(settings: Settings) -> Inventory:
    with Driver(settings) as driver:
        driver.timeout = min(driver.timeout, _INVENTORY_TIMEOUT)
        return driver.inventory()


def _obstacle(subject: ContainerInfo) -> str:
    if subject.spec["process"].get("selinuxLabel"):
        return "SELinux labels, which differ from pod to pod"
    in_spec = subject.pod.obstacle(subject.origin.name) if subject.pod else ""
    return subject.origin.unsupported or in_spec
