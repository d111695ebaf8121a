"""The programs that the node runs."""

import asyncio
import os
import shutil
import subprocess
import sys

import rattler

from integration.node import debian
from integration.node.cache import cached
from integration.node.paths import INSIDE_VENV, REPO, SOFTWARE
from warmpod.api import toml

PACKAGES = [
    "busybox-static",
    "checkpointctl",
    "containerd",
    "containernetworking-plugins",
    "criu",
    "crun",
    "curl",
    "docker-registry",
    "etcd-server",
    "iproute2",
    "iptables",
    "mount",
    "nftables",
    "openssl",
    "procps",
    "python3",
    "python3-pycriu",
    "python3-venv",
    "runc",
    "util-linux",
]
KUBERNETES = [f"kubernetes-{part} 1.34.*" for part in ("node", "server", "client")]
IS_NEWEST = bool(os.environ.get("WARMPOD_NEWEST"))
SYSTEM = "newest" if IS_NEWEST else "forky"
# Debian packages a new release in its experimental suite first, and that builds on sid.
_UPGRADE = """--customize-hook=for suite in sid experimental; do
    sed -n "s/ forky / $suite /p" "$1/etc/apt/sources.list" >"$1/etc/apt/sources.list.d/$suite.list"
done
chroot "$1" sh -c 'apt-get -o Acquire::Check-Valid-Until=false update &&
    apt-get -y -t experimental install containerd criu crun python3-pycriu runc'"""
# The two speak different versions of the driver's private checkpoint protocol.
LIBCUDA_RELEASES = ("575", "595")
UPSTREAM_PROTO = "usr/share/gocode/src/k8s.io/cri-api/pkg/apis/runtime/v1/api.proto"


def root_filesystem():
    """Debian forky, with warmpod's dependencies in a virtual environment."""
    dependencies = toml.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"]

    def build(folder):
        # Only the .proto file of this package is wanted, not its hundred dependencies.
        fetch_proto = (
            '--customize-hook=chroot "$1" sh -c "cd /tmp && apt-get download golang-k8s-cri-api-dev'
            ' && dpkg -x golang-k8s-cri-api-dev*.deb / && rm *.deb"'
        )
        hooks = [fetch_proto, *[_UPGRADE] * IS_NEWEST]
        debian.bootstrap(folder, "forky", "apt", PACKAGES, debian.current_keyring(), hooks)
        version = debian.chroot(folder, "python3", "-V").split()[1]
        debian.pip("download", version, "--dest", folder / "tmp/wheels", *dependencies)
        debian.chroot(folder, "python3", "-m", "venv", "--system-site-packages", INSIDE_VENV)
        install = ["install", "--quiet", "--no-index", "--find-links=/tmp/wheels"]
        debian.chroot(folder, f"{INSIDE_VENV}/bin/pip", *install, *dependencies)
        shutil.rmtree(folder / "tmp/wheels")

    return cached(SYSTEM, (PACKAGES, dependencies), build)


def on_host(program):
    """The command line that runs one of the node's programs outside it, with its own libraries."""
    root = root_filesystem()
    (loader,) = root.glob("usr/lib/*-linux-gnu/ld-linux-*.so.*")
    return [loader, "--library-path", loader.parent, root / "usr/bin" / program]


def kubernetes():
    return from_conda("kubernetes", KUBERNETES)


def libcuda(release):
    """NVIDIA's own library. It answers checkpoint calls without a GPU.

    Run as root it makes /dev/nvidiactl, so load it only where /dev is not the host's.
    """
    folder = from_conda(f"libcuda-{release}", [f"cuda-compat-impl {release}.*"])
    return (folder / "cuda-compat/libcuda.so.1").resolve()


def from_conda(name, specs):
    async def install(folder):
        downloads = SOFTWARE / "conda-downloads"
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=downloads),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, folder, cache_dir=downloads, show_progress=False)
        shutil.rmtree(downloads)

    return cached(name, specs, lambda folder: asyncio.run(install(folder)))


def build_package(folder, kind="wheel"):
    """warmpod as it stands in the working tree."""
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", f"--target={kind}", "--directory", folder],
        cwd=REPO,
        capture_output=True,
        check=True,
    )
