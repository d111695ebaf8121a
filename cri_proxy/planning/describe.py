"""Put together all that is known of a container that is about to start, and make its key."""

import dataclasses
import os
from typing import Any

import msgspec

from warmpod.api.annotations import Annotations
from warmpod.api.probes import Protocol
from warmpod.api.settings import Settings
from warmpod.cri_proxy.planning import blockers, environment, injection, mounts, node
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.podspec import PodSpec, ReadySignal
from warmpod.gpu import devices, job, support, toolkit
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import JOB_VARIABLE, Inventory
from warmpod.lifecycle.plan import (
    CaptureOptions,
    CapturePlan,
    ColdPlan,
    Container,
    Fingerprint,
    LivenessProbes,
    Owner,
    Plan,
    Pod,
    SaveOrder,
)
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import oci
from warmpod.snapshot import fingerprint, guest_files, hazards
from warmpod.snapshot.host import GpuSharing, Host
from warmpod.snapshot.volumes import is_ignored

DEFAULT_CONTROL_DIR = "/snapshot-control"
_INVENTORY_TIMEOUT = 15
_HINTS = ("name", "image", "command", "args", "env", "envFrom", "resources")


@dataclasses.dataclass(frozen=True)
class ContainerInfo:
    """One container, as the kubelet, containerd and the API server describe it."""

    id: str
    record: CreateRecord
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
    def paths(self) -> list[str]:
        return oci.paths(self.spec)


def cold(info: ContainerInfo, settings: Settings) -> ColdPlan:
    """The least that the wrapper needs. Nothing here can fail."""
    record, request, pod = info.record, info.request, info.pod
    own_probe = pod.readiness(record.name) if pod else None
    signal = pod.ready_signal(record.name, request) if pod else ReadySignal(request.ready)
    ready = signal.probe
    uses_control_dir = ready is not None and ready.protocol is Protocol.CONTROL_DIR
    # Before the annotation, this was how a pod said that its processes share nothing.
    refuses_job = info.variables.get(JOB_VARIABLE) == ""
    container = Container(
        id=info.id,
        name=record.name,
        pod=record.pod,
        controller=pod.controller if pod else "",
        revision=pod.revision if pod else "",
        restarted_at=pod.restarted_at if pod else 0,
        has_company=pod.has_company if pod else True,
        attempt=record.attempt,
        addresses=info.addresses,
        control_dir=_control_dir(info.variables) if uses_control_dir else "",
        ready=ready,
        ready_ports=signal.ports,
        ready_source=signal.source,
        schedules=pod.schedules(record.name) if pod else (),
        post_start=pod.post_start(record.name) if pod else (),
        health_check=own_probe or (None if uses_control_dir else request.ready),
        before_capture=request.before_capture,
        after_restore=request.after_restore,
        verify=request.verify,
        lineage=record.lineage,
        gpu_sharing=request.gpu_sharing or (GpuSharing.NONE if refuses_job else None),
    )
    volumes = mounts.volumes(info.spec, container, devices.gpu_paths(info.paths))
    copes = request.after_restore is not None or uses_control_dir
    return ColdPlan(
        settings=settings,
        container=msgspec.structs.replace(container, volumes=volumes),
        liveness=pod.liveness(record.name, signal) if pod else LivenessProbes(any_path=True),
        ignore_paths=request.ignore_paths,
        accept=(*request.accept, *hazards.RENEWABLE) if copes else request.accept,
    )


def injected(info: ContainerInfo, folder: StateDir) -> ContainerInfo:
    spec = info.spec
    if toolkit.is_nvidias(info.runtime):
        spec = injection.edited(info.runtime, spec, folder)
    asked = info.variables.get(devices.VISIBLE_DEVICES, "") not in ("", "none", "void")
    mounted = any(map(devices.REQUEST_MOUNT.fullmatch, info.paths))
    injection.require_visible_edits(spec, asked or mounted)
    return dataclasses.replace(info, spec=spec)


def with_gpus(info: ContainerInfo, settings: Settings) -> tuple[ColdPlan, Host]:
    plan = cold(info, settings)
    found = inventory(plan.settings) if devices.nodes(info.paths) else Inventory()
    own = devices.assigned(info.paths, found)
    if own:
        support.require_devices(found.driver, own, info.paths, info.variables)
    gpus = tuple(device.gpu for device in own)
    wants_job = JOB_VARIABLE not in info.variables and (
        plan.container.gpu_sharing is not GpuSharing.NONE
    )
    has_job = wants_job and job.is_possible(found.driver, plan.settings.gpu.driver_root)
    # Only now, because a container whose GPUs are not known could not leave them. Nor could its
    # probes be answered without the pod's spec.
    may_sleep = info.request.sleep_after and info.addresses
    sleep = info.pod.sleep(info.record.name, info.request) if info.pod and may_sleep else None
    fields = {"gpus": gpus, "has_cuda_job": has_job, "sleep": sleep}
    container = msgspec.structs.replace(plan.container, **fields)
    host = node.host(gpus, found.driver)
    return msgspec.structs.replace(plan, container=container, driver=host.driver), host


def for_capture(
    info: ContainerInfo, plan: Plan, host: Host, owner: Owner, secret: bytes
) -> CapturePlan:
    """The plan with its fingerprint. This reads the container's ConfigMaps and Secrets."""
    record, request, pod, container = info.record, info.request, info.pod, plan.container
    if refusal := blockers.refusal(_blockers(info)):
        raise refusal
    written = pod.container(record.name) if pod else {}
    hints = {record.pod.name: "metadata.name", record.pod.uid: "metadata.uid"}
    parts = environment.split(
        info.variables,
        written.get("env", []) if pod else None,
        hints | dict.fromkeys(info.addresses, "status.podIP"),
        request.ignore_env,
        bool(container.gpus),
    )
    process, words = info.spec["process"], written.get("command", []) + written.get("args", [])
    arguments = environment.command(process["args"], words, parts, request.ignore_env)
    config = mounts.config(container, pod, request.ignore_paths)
    workload = fingerprint.Workload(
        namespace=record.pod.namespace,
        container=record.name,
        image=record.image,
        service_account=pod.service_account if pod else "",
        member=record.member,
        request=request,
        spec={**info.spec, "process": {**process, "args": arguments}},
        sysctls=record.sysctls,
        environment=parts.workload,
        volumes=container.volumes,
        config_files=config.files,
        gpu_paths=devices.gpu_paths(info.paths),
        gpu_count=len(container.gpus),
        driver_nodes=devices.driver_nodes(info.paths),
        has_cuda_job=container.has_cuda_job,
        guest=guest_files.PROTOCOL,
        post_start=container.post_start,
        has_host_ipc=record.has_host_ipc,
    )
    fields = fingerprint.build(workload, secret)
    own, recurring = environment.naming(
        parts, record.pod.name, bool(record.member), request.ignore_env
    )
    # A member of a set keeps its name.
    naming = () if record.member else (*config.naming, *["/etc/hostname"] * ("HOSTNAME" in own))
    capture = CaptureOptions(
        image=info.image_name,
        warmup=request.warmup,
        per_pod_files=config.per_pod,
        tokens=config.tokens,
        expiring_files=config.expiring,
        naming_files=tuple(p for p in naming if not is_ignored(p, request.ignore_paths)),
        config_versions=config.versions,
        downward_env=own,
        recurring_env=recurring,
    )
    known = Fingerprint(
        key=fields,
        workload=fingerprint.digest(fields),
        portable_key=fingerprint.portable(workload),
        former_fields=fingerprint.former_fields(workload),
        owner=owner,
        hint=hint(record.pod, record.name, pod, request, host) if pod else "",
        host=host,
    )
    plan = msgspec.structs.replace(
        plan, container=msgspec.structs.replace(container, identity=parts.identity)
    )
    return CapturePlan(**plan.fields(), fingerprint=known, capture=capture)


def for_save(plan: CapturePlan, order: SaveOrder) -> CapturePlan:
    """`plan` is that of a capture on demand."""
    return msgspec.structs.replace(
        plan,
        # The packs of custom storage are all new each time.
        settings=plan.settings.changed(gpu_custom_storage=False),
        accept=(*plan.accept, *hazards.OF_CLONES, *hazards.OF_A_MOVE),
        capture=msgspec.structs.replace(plan.capture, packs_memory=True),
        save=order,
    )


def hint(pod: Pod, name: str, spec: PodSpec, request: Annotations, host: Host) -> str:
    """What a workload's pods have in common that is known when one arrives. Not their GPUs."""
    written = spec.container(name)
    parts = {part: written.get(part) for part in _HINTS}
    parts |= {"namespace": pod.namespace, "owner": spec.require_owner().uid}
    machine = (host.architecture, host.cpu_features, host.kernel, host.criu)
    return fingerprint.digest(parts | {"version": request.version, "host": machine})


def _control_dir(variables: dict[str, str]) -> str:
    given = variables.get("SNAPSHOT_CONTROL_DIR") or variables.get("DYN_SNAPSHOT_CONTROL_DIR", "")
    is_usable = given.startswith("/") and os.path.normpath(given).strip("/")
    return os.path.normpath(given) if is_usable else DEFAULT_CONTROL_DIR


def inventory(settings: Settings) -> Inventory:
    with Driver(settings) as driver:
        driver.timeout = min(driver.timeout, _INVENTORY_TIMEOUT)
        return driver.inventory()


def _blockers(info: ContainerInfo) -> list[blockers.Blocker]:
    """The OCI spec and the kubelet's request show some that the pod's spec may not."""
    found = blockers.of_container(info.pod, info.record.name, info.request) if info.pod else []
    is_shared = any("rshared" in mount.get("options", []) for mount in info.spec.get("mounts", []))
    things = [
        "SELinux labels, which differ from pod to pod"
        * bool(info.spec["process"].get("selinuxLabel")),
        "mountPropagation: Bidirectional" * is_shared,
        "a network device of the node (linux.netDevices), which runc does not move at a restore"
        * bool(info.spec["linux"].get("netDevices")),
        "" if blockers.refusal(found) else info.record.unsupported,
    ]
    return [*found, *map(blockers.using, filter(None, things))]
