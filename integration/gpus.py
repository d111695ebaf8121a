"""The fake driver's GPUs, for the tests and the benchmark.

python -m integration.gpus    gives them to the running node
"""

import json
import os
import shutil

from integration import cluster
from integration.node import paths, software
from integration.node.lifecycle import PATIENCE
from integration.standin import build, device_plugin
from integration.standin.device_plugin import DRIVER_ROOT, LIBRARY_FOLDER

SETTINGS = "/run/stand-in"
# Each version's files, as the root filesystems of the GPU Operator's driver containers are.
_IMAGES = "/var/lib/driver-images"
# cuInit's usual two seconds in every pod would add minutes to the tests.
QUICK_INIT = {"FAKE_CUINIT_MS": "0"}


def offer():
    """The node has no copy of the driver's libraries but the one mounted at DRIVER_ROOT."""
    if not cluster.path(device_plugin.CDI_SPEC).exists():
        build.install_toolkit(cluster.path("/"))
    install_driver()
    cluster.path(SETTINGS).mkdir(exist_ok=True)
    # A kubelet that starts removes the sockets of the plugins, which must then register again.
    if not cluster.path(f"{device_plugin.FOLDER}/stand-in.sock").exists():
        plugin = f"{paths.INSIDE_REPO}/integration/standin/device_plugin.py"
        cluster.run("sh", "-c", f"setsid python3 {plugin} >>/var/log/device-plugin.log 2>&1 &")

    def count():
        return int(cluster.api("nodes/node")["status"]["allocatable"].get("nvidia.com/gpu", 0))

    cluster.wait_for(lambda: count() == len(device_plugin.UUIDS), "the GPUs")


def image(version=build.VERSION):
    """A driver root on the node, where nothing looks for one."""
    if not (root := cluster.path(inside := f"{_IMAGES}/{version}")).exists():
        build.driver_root(root, version)
    return inside


def real_image(release):
    """NVIDIA's own libcuda, beside a fake NVML of its version. Returns the root and the version."""
    library = software.libcuda(release)
    version = library.name.removeprefix("libcuda.so.")
    if not (root := cluster.path(inside := f"{_IMAGES}/real-{version}")).exists():
        build.driver_root(root, version)
        shutil.copyfile(library, root / LIBRARY_FOLDER[1:] / library.name)
    return inside, version


def install_driver(version=build.VERSION, root=None):
    """As the GPU Operator does it, in a first install or an upgrade."""
    root, mounted = root or image(version), cluster.path(DRIVER_ROOT)
    if not mounted.exists() or not os.path.samefile(mounted, cluster.path(root)):
        remove_driver()
        cluster.run("mount", "--mkdir", "--bind", root, DRIVER_ROOT)
        build.describe_to_toolkit(cluster.path("/"), version)


def remove_driver():
    """Not lazily, so it fails if any process of the node still has the driver's files."""
    if cluster.path(f"{DRIVER_ROOT}/usr").exists():
        cluster.wait_for(
            lambda: not cluster.run("umount", DRIVER_ROOT, check=False).returncode,
            "the driver to be let go",
            timeout=10,
        )


def give_next(minors, strategy="nodes"):
    cluster.path(f"{SETTINGS}/next").write_text(json.dumps([strategy, list(minors)]))


def on_gpus(count=1, processes=1, limits=None, program="gpu_user", env=(), sharing=None, **more):
    """`sharing` is for warmpod.io/gpu-sharing: by default none for several processes."""
    resources = {"limits": {"nvidia.com/gpu": count, **(limits or {})}}
    env = QUICK_INIT | {"PATIENCE": str(PATIENCE)} | dict(env)
    pod = cluster.template(program, str(processes), resources=resources, env=env, **more)
    if sharing := ("none" if processes > 1 else "") if sharing is None else sharing:
        pod["metadata"]["annotations"]["warmpod.io/gpu-sharing"] = sharing
    return pod


def column(pod, name):
    return [device[name] for device in pod.get("/devices")]


if __name__ == "__main__":
    offer()
