"""What the machine is, and what its kernel allows."""

import gzip
import importlib.metadata
import os
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from integration.gpu_kit import containers, proxy, steps
from integration.gpu_kit.steps import Missing, output_of
from warmpod.api.errors import SnapshotError
from warmpod.gpu import libraries
from warmpod.lifecycle.plan import LivenessProbes
from warmpod.linux import page_cache
from warmpod.shim.fs.watcher import Watcher
from warmpod.shim.net import nft
from warmpod.shim.net.gate import Gate
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.snapshot.manifest import Network

_CONFIG = re.compile(
    r"CONFIG_(CHECKPOINT_RESTORE|PROC_CHILDREN|\w+_NS|\w+_DIAG|NF_TABLES\w*|NFT_\w+|NF_NAT"
    r"|NF_CONNTRACK|FANOTIFY|OVERLAY_FS|TMPFS\w*|SECCOMP\w*|USERFAULTFD|IO_URING|SYSVIPC|VETH"
    r"|MEMCG\w*|CGROUP\w*|BPF_SYSCALL|TRANSPARENT_HUGEPAGE\w*|CROSS_MEMORY_ATTACH|MODULES)\b"
)
_FILES = (
    "/proc/version",
    "/proc/self/cgroup",
    "/proc/self/limits",
    "/proc/meminfo",
    "/proc/devices",
    "/proc/driver/nvidia/version",
    "/proc/driver/nvidia/params",
    "/proc/sys/kernel/yama/ptrace_scope",
    "/sys/fs/cgroup/cgroup.controllers",
    "/sys/kernel/mm/transparent_hugepage/enabled",
    "/etc/os-release",
)
_LOADED = """import ctypes
ctypes.CDLL("libcuda.so.1")
print(next(line.split()[-1] for line in open("/proc/self/maps") if "/libcuda.so" in line))"""


def stage(run):
    with run.step("machine", 10) as found:
        _machine(run, found)
    with run.step("versions", 10, needs=["mount-namespace"]):
        _versions(run)
    with run.step("the loader's libcuda", 10, observes=True):
        run.facts(machine={"libcuda": output_of(run.machine["python"], "-c", _LOADED)})
    with run.step("driver's files", 10) as found:
        _libraries(run, found)
    with run.step("GPUs", 20):
        _gpus(run)
    if not run.is_rehearsal and shutil.which("nvidia-smi"):
        with run.step("nvidia-smi -q", 10, observes=True) as found:
            found["output"] = output_of("nvidia-smi", "-q", check=False)
    with _trying(run, "criu", "criu check", observes=True):
        output_of("criu", "check")
    # It also asks for features that warmpod does not use, so it decides nothing.
    with run.step("criu check --all", 15, observes=True) as found:
        found["output"] = output_of("criu", "check", "--all", check=False)
    with _trying(run, "fanotify"):
        Watcher(os.getpid(), []).stop()
    with _trying(run, "containers", "namespaces and cgroups"):
        containers.enter(run)
    if run.passed("namespaces and cgroups"):
        with _trying(run, "nftables"):
            _close_gate(run)
        with _trying(run, "overlay"):
            containers.mount_image(run, run.work.scratch / "image")
        with run.step("the doctor's trial", 20, needs=["criu"]):
            output_of(sys.executable, "-I", "-m", "warmpod.installer.doctor.trial", "runc")
            # Whatever `criu check` has missed, it can excuse no later failure.
            run.obstacles.pop("criu", None)
            run.facts(machine={"obstacles": run.obstacles})


@contextmanager
def _trying(run, feature, name=None, observes=False):
    """A failure becomes an obstacle, which the later stages can name as their reason."""
    with run.step(name or feature, 20, [feature], observes) as found:
        try:
            yield found
        except (Exception, steps.OutOfTime) as error:
            run.obstacles[feature] = str(error)[-500:]
            run.facts(machine={"obstacles": run.obstacles})
            raise


def _field(path, name):
    match = re.search(rf"^{name}\s*:\s*(.*)", Path(path).read_text(), re.MULTILINE)
    return match[1] if match else ""


def _machine(run, found):
    hardware = {
        "architecture": os.uname().machine,
        "cpu": _field("/proc/cpuinfo", "model name"),
        "cores": len(os.sched_getaffinity(0)),
        "memory": int(_field("/proc/meminfo", "MemTotal").split()[0]) << 10,
    }
    run.facts(hardware=hardware, versions={"kernel": os.uname().release})
    run.facts(machine={"available_memory": page_cache.available_memory()})
    found["capabilities"] = _field("/proc/self/status", "CapEff")
    found["seccomp"] = _field("/proc/self/status", "Seccomp")
    found["namespaces"] = sorted(os.listdir("/proc/self/ns"))
    found["devices"] = sorted(map(str, Path("/dev").glob("nvidia*")))
    rows = map(str.split, Path("/proc/self/mounts").read_text().splitlines())
    found["mounts"] = [f"{row[1]} {row[2]} {row[3][:2]}" for row in rows][:200]
    found["files"] = {path: Path(path).read_text() for path in _FILES if os.path.exists(path)}
    if os.path.exists("/proc/config.gz"):
        with gzip.open("/proc/config.gz", "rt") as lines:
            found["config"] = [line.strip() for line in lines if _CONFIG.search(line)]


def _versions(run):
    places = dict.fromkeys(("torch", "triton"), run.machine["python_paths"])
    places |= dict.fromkeys(("cuda-bindings", "nvidia-ml-py"), sys.path)
    for name, path in places.items():
        for package in importlib.metadata.distributions(name=name, path=path):
            run.facts(versions={name: package.version})
    run.facts(versions={"criu": output_of("criu", "--version").split()[1]})
    run.facts(versions={"runc": output_of("runc", "--version").split()[2]})


def _libraries(run, found):
    """If warmpod cannot find them by itself, this step fails, and the later ones are told."""
    try:
        own = libraries.find()
    except SnapshotError:
        if "libcuda" in run.machine:
            run.facts(machine={"driver_root": os.path.dirname(run.machine["libcuda"])})
        raise
    found.update(cuda=own.cuda, nvml=own.nvml, version=own.version)
    run.facts(machine={"libcuda": run.machine.get("libcuda", own.cuda)})


def _gpus(run):
    inventory = proxy.inventory(run)
    gpus = [
        {"model": each.gpu.model, "memory": each.free + each.used} for each in inventory.devices
    ]
    run.facts(hardware={"gpus": gpus}, versions={"driver": inventory.driver})
    if not (usable := [each for each in inventory.devices if os.path.exists(each.gpu.device)]):
        raise Missing("NVML lists no GPU that has a device node")
    run.facts(machine={"gpu": usable[0].gpu.device, "free_gpu_memory": usable[0].free})
    # One that is in use may be somebody else's.
    twins = (d for d in usable[1:] if d.gpu.model == usable[0].gpu.model and not d.processes)
    run.facts(machine={"other_gpu": next((each.gpu.device for each in twins), "")})


def _close_gate(run):
    """With the product's own rules, since a kernel may have only some parts of nftables."""
    network = containers.namespace("net", run.work.scratch)
    with (
        PodNetwork(network) as pod,
        Gate(pod, LivenessProbes(), ("127.0.0.1",), lambda: None, os.getpid()) as gate,
        gate.closed(),
    ):
        pass
    with nft.refusing(network, Network(tcp_ports=(1,))):
        pass


if __name__ == "__main__":
    steps.run(stage)
