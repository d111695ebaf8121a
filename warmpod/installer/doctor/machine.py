"""Checks of what the node must offer before warmpod can capture anything."""

import os
import shutil
import sys

import msgspec

import warmpod
from warmpod.api.errors import SnapshotError, WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.gpu import libraries, support
from warmpod.gpu.client import Driver
from warmpod.installer import cri
from warmpod.installer.doctor import trial
from warmpod.installer.doctor.findings import Concern, output_of
from warmpod.linux import atomicfile, syscalls
from warmpod.linux.parallel import Background
from warmpod.shim.net import nft

_CLONE_NEWNET = 0x40000000
_CGROUPS = "/sys/fs/cgroup"
_PYTHON_CALLS = ("pidfd_open", "memfd_create", "eventfd", "splice")
_NO_OVERLAY = ("native", "btrfs", "zfs", "devmapper", "fuse-overlayfs", "blockfile")
_GET_CRIU = "Install CRIU 4.2 or later, or use the Helm chart, whose image brings it."
# As reported in issues 53 and 58 of NVIDIA/cuda-checkpoint.
_DRIVER_BUGS = {
    "595.71.05": "with this version, the end of a restored process has hung a whole node",
    "610.57.04": "with this version, a capture has crashed a process that has many threads",
}


def kernel() -> str:
    release = os.uname().release
    if cri.numbers(release) < (5, 13):
        raise WarmpodError(f"Linux {release} is too old", "Boot Linux 5.13 or later.")
    if not os.path.exists("/proc/self/ns/time"):
        raise WarmpodError("it has no time namespaces", "Boot a kernel with CONFIG_TIME_NS.")
    try:
        os.close(syscalls.call("fanotify_init", 0, os.O_RDONLY))
    except OSError as error:
        raise WarmpodError(
            f"fanotify: {error.strerror}", "Boot a kernel with CONFIG_FANOTIFY."
        ) from None
    if cri.numbers(release) < (6, 1):
        raise Concern(f"Linux {release} restores without huge pages", "6.1 or later is faster.")
    return f"Linux {release}"


def cgroups() -> str:
    if os.path.exists(unified := f"{_CGROUPS}/cgroup.controllers"):
        version, lacking = 2, {"memory"} - set(atomicfile.read_text(unified).split())
    else:
        version, lacking = 1, {"memory", "freezer"} - set(os.listdir(_CGROUPS))
    if lacking:
        raise WarmpodError(
            f"cgroup v{version} lacks {' and '.join(sorted(lacking))}",
            "Take cgroup_disable off the kernel's command line, or add cgroup_enable=memory.",
        )
    return f"v{version}"


def nftables() -> str:
    def gate() -> None:
        # This thread alone moves, and the namespace ends with it.
        syscalls.call("unshare", _CLONE_NEWNET)
        table = nft.Table("/proc/thread-self/ns/net")
        try:
            table.create("chain c { type nat hook prerouting priority 0; tcp dport 1 redirect; }")
        finally:
            table.close()

    try:
        Background(gate).result()
    except SnapshotError as failure:
        fix = "Install the nftables package, and the kernel modules nft_chain_nat and nft_redir."
        raise WarmpodError(failure.detail, fix) from None
    return "can gate a pod"


def criu() -> str:
    version = output_of("criu", "--version", fix=_GET_CRIU).removeprefix("Version: ")
    if cri.numbers(version) < (4, 2):
        raise WarmpodError(f"CRIU {version} is too old", _GET_CRIU)
    return version


def python() -> str:
    """A Python that was built against old kernel headers or an old C library lacks these calls."""
    version = f"Python {sys.version.split()[0]}"
    if missing := [f"os.{name}" for name in _PYTHON_CALLS if not hasattr(os, name)]:
        raise WarmpodError(
            f"{version} at {printable(sys.executable)} lacks {' and '.join(missing)}",
            "Make warmpod's virtual environment from the distribution's own Python, not from"
            " conda's, or use the Helm chart, whose image brings one.",
        )
    return version


def pycriu() -> str:
    fix = (
        "Install python3-pycriu, and make warmpod's virtual environment from the node's own Python"
        " with --system-site-packages."
    )
    # Import it as the runtime wrapper will, without the caller's PYTHONPATH.
    code = (
        "import sys\ntry:\n import warmpod.shim.oci.images\n"
        "except Exception as error:\n sys.exit(getattr(error, 'detail', repr(error)))"
    )
    output_of(sys.executable, "-I", "-c", code, fix=fix)
    return f"loads in Python {sys.version.split()[0]}"


def code() -> str:
    """Only root should be able to change the code, because the service runs it as root."""
    folder = os.path.dirname(os.path.dirname(os.path.realpath(warmpod.__file__)))
    while folder != "/":
        if (found := os.stat(folder)).st_uid or found.st_mode & 0o1002 == 0o0002:
            raise Concern(
                f"a user other than root can change {printable(folder)}",
                "Install warmpod as root, in a folder such as /opt/warmpod.",
            )
        folder = os.path.dirname(folder)
    return "only root can change it"


def containerd(settings: Settings) -> str:
    try:
        version = cri.version(settings.containerd)
    except WarmpodError as error:
        fix = "Start containerd with its CRI plugin, or set containerd in warmpod's config."
        raise WarmpodError(error.detail, error.hint or fix) from None
    if cri.numbers(version) < (1, 7):
        raise WarmpodError(f"containerd {version} is too old", "Install 1.7 or later.")
    config = msgspec.json.decode(cri.status(settings.containerd).info.get("config", "{}"))
    if (
        snapshotter := config.get("containerd", {}).get("snapshotter") or "overlayfs"
    ) in _NO_OVERLAY:
        raise WarmpodError(
            f"its snapshotter is {printable(snapshotter)}, whose files warmpod cannot save",
            "Set containerd's snapshotter to overlayfs.",
        )
    if config.get("enableSelinux"):
        raise WarmpodError(
            "it gives pods SELinux labels, so every pod starts cold",
            "Set enable_selinux = false in containerd's config, or use other nodes.",
        )
    return version


def runtime(name: str, switches: tuple[str, ...]) -> str:
    if not shutil.which(name):
        raise Concern(
            f"{printable(name)} is not installed, so its pods cannot start even without warmpod",
            "Install it, if any pod needs it.",
        )
    version = output_of(name, "--version", fix="Install it again.")
    fix = "Mend any failure above first. `criu check` says what the kernel lacks."
    if os.path.basename(name) == "crun":
        fix += " crun also needs libcriu (Debian: libcriu2)."
    output_of(
        sys.executable, "-I", "-m", "warmpod.installer.doctor.trial", name, *switches, fix=fix
    )
    confined = f" under AppArmor's {profile}" if (profile := trial.apparmor_profile()) else ""
    return f"{version} captured and restored a container{confined}"


def gpus(settings: Settings) -> str:
    try:
        with Driver(settings) as driver:
            found = driver.inventory()
        support.require_driver(printable(found.driver))
    except SnapshotError as failure:
        problem, _, fix = failure.detail.partition("; ")
        is_absent = problem.startswith(libraries.NOT_FOUND) and not settings.gpu.driver_root
        if is_absent and not libraries.node_has_gpus():
            raise Concern("no NVIDIA GPU, so only pods without a GPU are restored") from None
        raise WarmpodError(problem, _until_you(fix or "mend what nvidia-smi shows")) from None
    if not found.devices:
        raise WarmpodError("the driver finds no GPU", _until_you("mend what nvidia-smi shows"))
    models = ", ".join(sorted({printable(device.gpu.model) for device in found.devices}))
    seen = f"{len(found.devices)} x {models}, driver {printable(found.driver)}"
    seen += f" in {printable(os.path.dirname(found.libcuda))}"
    try:
        support.require_devices(found.driver, found.devices, (), {})
    except SnapshotError as failure:
        problem, _, fix = failure.detail.partition("; ")
        raise Concern(f"{seen}: {problem}", _until_you(fix)) from None
    if known := _DRIVER_BUGS.get(found.driver):
        raise Concern(f"{seen}: {known}", "Install another version of the driver.")
    if not all(device.is_persistent for device in found.devices):
        fix = "Run nvidia-persistenced."
        raise Concern(f"{seen}: without persistence mode, each restore waits for cuInit", fix)
    return seen


def _until_you(fix: str) -> str:
    return f"GPU pods start cold until you {fix}."
