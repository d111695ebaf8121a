"""containerd's part: a pod's namespaces, an overlay root, an OCI spec, and calls to the runtime.

The image is the machine's own root filesystem, since that is where torch is.
"""

import json
import os
import re
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from integration.gpu_kit import cgroups, sandbox, servers
from integration.gpu_kit.steps import Failure, Missing
from warmpod.linux import syscalls

PORT = 8000
# Where one of these is missing, a container cannot be expected to start, or to be restored.
TO_START = ("containers", "overlay")
TO_RESTORE = (*TO_START, "criu")

_WORKLOAD, _MODEL = Path("/workload"), Path("/model")
_SHARED_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
# Without MKNOD, so that libcuda makes no nodes for other GPUs. NVIDIA's toolkit stops it too.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")
# For Python, torch and the CUDA context.
_BESIDE_WEIGHTS = 12 << 30


def enter(run):
    """Whatever this process mounts from now on goes when it and its containers have gone."""
    for name in ("mount-namespace", "cgroups"):
        if name in run.obstacles:
            raise Missing(f"{name}: {run.obstacles[name]}")
    sandbox.unshare("mnt")
    cgroups.enter(run.machine["cgroups"])


def namespace(kind, folder):
    own = f"/proc/thread-self/ns/{kind}"
    with syscalls.inside(kind, own):
        sandbox.unshare(kind)
        sandbox.bind(own, folder / kind)
    return str(folder / kind)


def mount_image(run, bundle):
    for name in ("upper", "work"):
        (bundle / name).mkdir(parents=True)
    layers = f"lowerdir={run.work.layer}:/,upperdir={bundle}/upper,workdir={bundle}/work"
    sandbox.mount("overlay", bundle / "rootfs", layers)
    for variable in ("HOME", "TMPDIR"):
        (bundle / "rootfs" / os.environ[variable].lstrip("/")).mkdir(parents=True, exist_ok=True)


def outside_image(needed, mount_points):
    """An overlay shows one filesystem. These paths lie on others, and parents come first."""
    others = [point for point in map(Path, mount_points) if point != Path("/")]
    found = {point for point in others if any(map(point.is_relative_to, needed))}
    for path in sorted(needed):
        if any(map(path.is_relative_to, others)) and not any(map(path.is_relative_to, found)):
            found.add(path)
    return sorted(found)


def _machines_mounts(run):
    libraries = servers.variables(run, _WORKLOAD)["LD_LIBRARY_PATH"].split(":")
    paths = [
        "/usr",
        "/lib",
        "/lib64",
        *run.machine["python_paths"],
        *filter(os.path.isabs, libraries),
    ]
    needed = {Path(path).resolve() for path in paths if os.path.exists(path)}
    rows = map(str.split, Path("/proc/self/mounts").read_text().splitlines())
    points = [re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), row[1]) for row in rows]
    needed -= {Path("/")}
    return [
        _bind(path, path, "ro") for path in outside_image(needed, filter(os.path.exists, points))
    ]


def _bind(source, destination, access):
    options = ["bind", "rprivate", access]
    return {
        "destination": str(destination),
        "type": "bind",
        "source": str(source),
        "options": options,
    }


def _fresh(kind, destination, *options):
    return {"destination": destination, "type": kind, "source": kind, "options": list(options)}


def _devices(run, gpu):
    gpu = gpu or run.machine.get("gpu")
    gpu = gpu or min(map(str, Path("/dev").glob("nvidia[0-9]*")), default="")
    if not gpu:
        raise Missing("there is no /dev/nvidiaN")
    for path in filter(os.path.exists, (gpu, *_SHARED_DEVICES)):
        status = os.stat(path)
        numbers = {"major": os.major(status.st_rdev), "minor": os.minor(status.st_rdev)}
        yield path, {"type": "c", **numbers}, stat.S_IMODE(status.st_mode)


class Container:
    """The only container of a new pod. It is made, and not yet started."""

    def __init__(self, run, name, runtime, gpu=""):
        self.id, self.sandbox, self.name, self.pid = (
            os.urandom(32).hex(),
            os.urandom(8).hex(),
            name,
            0,
        )
        self._run, self._runtime = run, runtime
        self.cgroup = f"/pods/{self.id}"
        self.bundle = run.work.scratch / "bundles" / self.id
        self._pod = run.work.scratch / "sandboxes" / self.sandbox
        sandbox.mount("tmpfs", self._pod / "shm", "mode=1777,size=64m")
        mount_image(run, self.bundle)
        # For `ctr`'s calls. CRIU's own lock needs iptables, which the machine may not have.
        (self.bundle / "criu.conf").write_text("network-lock skip\n")
        self.spec = self._spec(gpu)
        (self.bundle / "config.json").write_text(json.dumps(self.spec))

    def _spec(self, gpu):
        run, devices = self._run, list(_devices(self._run, gpu))
        rules = [{"allow": True, **numbers, "access": "rw"} for _, numbers, _ in devices]
        resources = {"devices": [{"allow": False, "access": "rwm"}, *rules]}
        if "memory-cgroup" not in run.obstacles:
            resources["memory"] = {"limit": 2 * run.machine["weights"] + _BESIDE_WEIGHTS}
        shared = {"net": "network", "ipc": "ipc", "uts": "uts"}
        joined = [{"type": t, "path": namespace(kind, self._pod)} for kind, t in shared.items()]
        capabilities = [f"CAP_{name}" for name in _CAPABILITIES]
        return {
            "ociVersion": "1.1.0",
            "annotations": {"org.criu.config": str(self.bundle / "criu.conf")},
            "root": {"path": "rootfs"},
            "process": {
                "args": servers.serving(run, _WORKLOAD, _MODEL, PORT),
                "cwd": "/",
                "env": [f"{n}={v}" for n, v in servers.variables(run, _WORKLOAD).items()],
                "user": {"uid": 0, "gid": 0},
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            },
            "mounts": [
                _fresh("proc", "/proc", "nosuid", "noexec", "nodev"),
                _fresh("tmpfs", "/dev", "nosuid", "mode=755", "size=65536k"),
                _fresh("sysfs", "/sys", "nosuid", "noexec", "nodev", "ro"),
                _bind(self._pod / "shm", "/dev/shm", "rw"),
                _bind(run.work.model, _MODEL, "ro"),
                *_machines_mounts(run),
            ],
            "linux": {
                "cgroupsPath": self.cgroup,
                "devices": [{"path": p, **numbers, "fileMode": m} for p, numbers, m in devices],
                "resources": resources,
                "namespaces": [{"type": "pid"}, {"type": "mount"}, *joined],
            },
        }

    def call(self, verb, *arguments):
        """With the flags that containerd gives. A new container inherits the streams."""
        log = self.bundle / "log.json"
        command = [self._runtime, "--root", self._run.work.scratch / "runc", "--log", log]
        command += ["--log-format", "json", verb, *arguments, self.id]
        with (
            syscalls.closing(servers.output_pipe()) as output,
            syscalls.closing(servers.output_pipe()) as errors,
        ):
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors}
            child = subprocess.Popen(list(map(str, command)), cwd=self.bundle, **streams)
        if child.wait():
            said = log.read_text()[-1500:] if log.exists() else ""
            raise Failure(f"{verb} ended with {child.returncode}: {said}")

    def launch(self, verb, *arguments):
        pid_file = self.bundle / "init.pid"
        self.call(verb, "--bundle", self.bundle, "--pid-file", pid_file, *arguments)
        self.pid = int(pid_file.read_text())

    def start(self):
        self.launch("create")
        self.call("start")

    def ask(self, *path):
        return servers.ask(self.pid, PORT, *path)

    def remove(self):
        """Gives its RAM and its GPU memory back."""
        with suppress(Failure):
            self.call("delete", "--force")
        if self.pid:
            with suppress(ChildProcessError):
                os.waitpid(self.pid, 0)
        self.pid = 0
