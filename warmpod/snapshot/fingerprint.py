"""A workload's fingerprint: one field for each thing that must be equal to restore.

It is built from the OCI spec that containerd made, because that holds what the container really
gets: the image's defaults, the seccomp profile's content, and the edits of CDI and NRI.
"""

import hashlib
import hmac
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from warmpod.api.annotations import Annotations
from warmpod.snapshot.volumes import Volume

Key = dict[str, str]

ACCOUNT, MEMORY_LIMIT, FILE = "service account", "memory limit", "file "

# Every other entry of `process` and `linux` is a field, known to us or not.
_HANDLED_PROCESS = {"args", "cwd", "env", "user"}
_HANDLED_LINUX = {"cgroupsPath", "devices", "namespaces", "resources"}
_PLAIN_LENGTH = 60
OOM_SCORE, _BEST_EFFORT = "security oomScoreAdj", 1000


class Workload(msgspec.Struct, frozen=True):
    namespace: str
    container: str
    image: str
    service_account: str
    member: str
    request: Annotations
    spec: dict[str, Any]
    sysctls: dict[str, str]
    # Without what differs between the pods of one workload.
    environment: dict[str, str]
    volumes: tuple[Volume, ...]
    # Path in the container -> content, for each file of a ConfigMap or Secret.
    config_files: dict[str, bytes]
    # Mount destinations and device paths that name one GPU or another.
    gpu_paths: frozenset[str]
    gpu_count: int
    # Device paths whose major number the kernel chooses when it loads the driver.
    driver_nodes: frozenset[str]
    has_cuda_job: bool
    guest: str
    post_start: tuple[str, ...] = ()
    has_host_ipc: bool = False


def build(workload: Workload, secret: bytes) -> Key:
    def hidden(value: object) -> str:
        data = value if isinstance(value, bytes) else _canonical(value).encode()
        return f"hmac:{hmac.new(secret, data, 'sha256').hexdigest()[:32]}"

    request, spec = workload.request, workload.spec
    process, linux = spec["process"], spec["linux"]
    resources = linux.get("resources", {})
    cpu = resources.get("cpu", {})
    key = {
        "namespace": workload.namespace,
        "container": workload.container,
        "image": workload.image,
        ACCOUNT: workload.service_account,
        "command": hidden(process["args"]),
        "working directory": process["cwd"],
        "user": _short(process.get("user")),
        "read-only root": _short(spec["root"].get("readonly", False)),
        "namespaces": _short(sorted((ns["type"], "path" in ns) for ns in linux["namespaces"])),
        "sysctls": _short(workload.sysctls),
        "cpu limit": _short([cpu.get("quota"), cpu.get("period")]),
        MEMORY_LIMIT: _short(resources.get("memory", {}).get("limit")),
        "hugepage limits": _short(resources.get("hugepageLimits")),
        "gpu count": str(workload.gpu_count),
        "version": _short(request.version),
        "ready": hidden(msgspec.to_builtins(request.ready)),
        "warmup": hidden(msgspec.to_builtins(request.warmup)),
        "before-capture": hidden(msgspec.to_builtins(request.before_capture)),
        "ignore-paths": _short(request.ignore_paths),
        "warmpod guest": workload.guest,
    }
    if request.verify:
        key["verify"] = hidden(msgspec.to_builtins(request.verify))
    if workload.member:
        key["member"] = workload.member
    if workload.post_start:
        key["postStart"] = hidden(workload.post_start)
    if workload.has_host_ipc:
        key["hostIPC"] = "true"
    if workload.has_cuda_job:
        key["cuda job file"] = "true"
    for section, handled in ((process, _HANDLED_PROCESS), (linux, _HANDLED_LINUX)):
        key |= {f"security {n}": _short(v) for n, v in section.items() if n not in handled}
    # The score follows the pod's requests and the node's size, and a restore sets it.
    if OOM_SCORE in key:
        key[OOM_SCORE] = _short(_BEST_EFFORT)
    key |= {f"env {name}": hidden(value) for name, value in workload.environment.items()}
    key |= {FILE + path: hidden(data) for path, data in workload.config_files.items()}
    kinds = {volume.destination: volume.kind.value for volume in workload.volumes}
    for mount in spec.get("mounts", []):
        if (destination := mount["destination"]) not in workload.gpu_paths:
            kind = kinds.get(destination, mount.get("type", ""))
            key[f"mount {destination}"] = " ".join([kind, *sorted(mount.get("options", []))])
    for device in linux.get("devices", []):
        if device["path"] not in workload.gpu_paths:
            is_numbered_by_node = device["path"] in workload.driver_nodes
            key |= _device_field({**device, "major": None} if is_numbered_by_node else device)
    return key


def former_fields(workload: Workload) -> Key:
    """Earlier releases kept the exact OOM score, and the major number of the driver's nodes."""
    score = workload.spec["process"].get("oomScoreAdj", _BEST_EFFORT)
    fields = {OOM_SCORE: _short(score)} if score != _BEST_EFFORT else {}
    for device in workload.spec["linux"].get("devices", []):
        fields |= _device_field(device) if device["path"] in workload.driver_nodes else {}
    return fields


def _device_field(device: dict[str, Any]) -> Key:
    return {f"device {device['path']}": _short({**device, "path": None})}


def portable(workload: Workload) -> Key:
    """A fingerprint without the node's secret. Whoever reads it can test guesses at its values."""
    return build(workload, b"")


def portable_digest(key: Mapping[str, str], secret: bytes) -> str:
    """Names the folder of a snapshot that was captured elsewhere."""
    return hmac.new(secret, _canonical(key).encode(), "sha256").hexdigest()[:32]


def digest(key: Mapping[str, object]) -> str:
    return hashlib.sha256(_canonical(key).encode()).hexdigest()[:32]


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The names of the fields that differ. Never their values."""
    return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _short(value: object) -> str:
    text = _canonical(value)
    if len(text) <= _PLAIN_LENGTH:
        return text
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:32]}"
