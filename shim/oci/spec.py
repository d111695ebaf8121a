"""The container's OCI spec, and the few things that warmpod adds to it."""

import os

import msgspec

from warmpod.gpu import job_file
from warmpod.gpu.messages import JOB_VARIABLE
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile, oci
from warmpod.linux.oci import Spec
from warmpod.shim.oci import seccomp
from warmpod.snapshot import guest_files


def original(folder: StateDir, bundle: str) -> Spec:
    """As containerd wrote it. The first call keeps a copy."""
    if not os.path.exists(folder.original_spec):
        atomicfile.write_bytes(folder.original_spec, atomicfile.read_bytes(_path(bundle)))
    spec: Spec = msgspec.json.decode(atomicfile.read_bytes(folder.original_spec))
    return spec


def injected(folder: StateDir, spec: Spec) -> Spec:
    """With what NVIDIA's runtime adds on `create`. The proxy has asked it."""
    if not os.path.exists(folder.injected_spec):
        return spec
    edited: Spec = msgspec.json.decode(atomicfile.read_bytes(folder.injected_spec))
    linux = {name: edited["linux"].get(name) for name in ("devices", "resources")}
    parts = {name: edited.get(name) for name in ("process", "mounts", "hooks")}
    return {**spec, **_present(parts), "linux": {**spec["linux"], **_present(linux)}}


def _present(parts: Spec) -> Spec:
    return {name: value for name, value in parts.items() if value is not None}


def read(bundle: str) -> Spec:
    spec: Spec = msgspec.json.decode(atomicfile.read_bytes(_path(bundle)))
    return spec


def write(bundle: str, spec: Spec) -> None:
    atomicfile.write(_path(bundle), spec)


def _path(bundle: str) -> str:
    return os.path.join(bundle, "config.json")


def rootfs(spec: Spec, bundle: str) -> str:
    return os.path.join(bundle, str(spec["root"]["path"]))


def cgroups_mode(spec: Spec) -> str:
    """`ignore` would leave a restored container in the node's cgroup namespace."""
    return "soft" if oci.namespace(spec, "cgroup") is not None else "ignore"


def for_cold_start(spec: Spec, folder: StateDir, plan: Plan) -> Spec:
    spec = {**spec, "annotations": {**spec.get("annotations", {})}}
    spec["annotations"]["org.criu.config"] = folder.criu_config
    if (given := oci.environment(spec)).get(JOB_VARIABLE) == "":
        # It asks warmpod for no job file. The driver would fail to open it, and cuInit with it.
        del given[JOB_VARIABLE]
        spec = _with_variables(spec, given)
    if not (control_dir := plan.container.control_dir):
        return spec
    if all(mount["destination"] != control_dir for mount in spec["mounts"]):
        options = ["nosuid", "nodev", "noexec", "mode=1777", "size=1m", "nr_inodes=256"]
        spec = _with_mount(spec, control_dir, "tmpfs", "tmpfs", options)
    names = ("SNAPSHOT_CONTROL_DIR", "DYN_SNAPSHOT_CONTROL_DIR")
    return _with_variables(spec, dict.fromkeys(names, control_dir) | oci.environment(spec))


def for_snapshot(spec: Spec, folder: StateDir, plan: Plan) -> Spec:
    """A source pod and its restored pods get the same."""
    spec = for_cold_start(spec, folder, plan)
    options = ["bind", "rprivate", "ro", "nosuid", "nodev", "noexec"]
    spec = _with_mount(spec, guest_files.MOUNT, "bind", folder.guest, options)
    given = oci.environment(spec)
    search = [f"{guest_files.MOUNT}/python", *filter(None, [given.get("PYTHONPATH")])]
    given["PYTHONPATH"] = ":".join(search)
    if plan.container.has_cuda_job:
        options = ["nosuid", "nodev", "noexec", "mode=755", "size=256m", "nr_inodes=8"]
        spec = _with_mount(spec, job_file.FOLDER, "tmpfs", "tmpfs", options)
        given[JOB_VARIABLE] = job_file.PATH
    spec = _with_variables(spec, given)
    return {**spec, "linux": {**spec["linux"], "seccomp": seccomp.for_snapshot(spec["linux"])}}


def _with_mount(spec: Spec, destination: str, kind: str, source: str, options: list[str]) -> Spec:
    mount = {"destination": destination, "type": kind, "source": source, "options": options}
    return {**spec, "mounts": [*spec["mounts"], mount]}


def _with_variables(spec: Spec, variables: dict[str, str]) -> Spec:
    entries = [f"{name}={value}" for name, value in variables.items()]
    return {**spec, "process": {**spec["process"], "env": entries}}
