"""Put the stand-in on the node."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

from integration.standin.device_plugin import LIBRARY, UUIDS

HERE = Path(__file__).parent
LIBRARIES = {"libcuda.so.1": ["process.c", "checkpoint.c"], "libnvidia-ml.so.1": ["nvml.c"]}
# Set aside for local use, so no driver answers to them.
MAJOR, GRAPHICS_MAJOR = 120, 121
# A folder with NVIDIA's own nvidia-container-runtime and nvidia-cdi-hook, to use in place of ours.
REAL_TOOLKIT = os.environ.get("WARMPOD_TEST_TOOLKIT")
TOOLKIT_CONFIG = """accept-nvidia-visible-devices-as-volume-mounts = true
[nvidia-container-runtime]
mode = "cdi"
"""
_SOCKET = "/run/nvidia-persistenced/socket"


def install(root):
    for name, sources in LIBRARIES.items():
        command = ["gcc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-pthread"]
        command += [f"-Wl,-soname,{name}", "-o", root / "usr/lib" / name, *sources, "-ldl"]
        subprocess.run(command, cwd=HERE, check=True)
    programs = root / "usr/local/bin"
    shutil.copy(HERE / "cuda-checkpoint", programs)
    shutil.copy("/usr/bin/true", programs / "nvidia-container-runtime-hook")
    for name in ("nvidia-container-runtime", "nvidia-cdi-hook"):
        shutil.copy(Path(REAL_TOOLKIT or HERE, name), programs)
    nodes = {"/dev/nvidia-uvm": (stat.S_IFCHR, 1, 5), _SOCKET: (stat.S_IFSOCK, 0, 0)}
    for minor in range(len(UUIDS)):
        nodes[f"/dev/nvidia{minor}"] = (stat.S_IFCHR, MAJOR, minor)
        nodes[f"/dev/dri/card{minor}"] = (stat.S_IFCHR, GRAPHICS_MAJOR, minor)
    for path, (kind, *numbers) in nodes.items():
        _made(root, path).unlink(missing_ok=True)
        os.mknod(root / path[1:], kind, os.makedev(*numbers))
        (root / path[1:]).chmod(0o666)
    _made(root, "/etc/cdi/stand-in.json").write_text(json.dumps(_cdi_spec()))
    _made(root, "/etc/nvidia-container-runtime/config.toml").write_text(TOOLKIT_CONFIG)


def _made(root, path):
    (root / path[1:]).parent.mkdir(exist_ok=True)
    return root / path[1:]


def _hook(*arguments):
    path = "/usr/local/bin/nvidia-cdi-hook"
    return {"hookName": "createContainer", "path": path, "args": ["nvidia-cdi-hook", *arguments]}


def _cdi_spec():
    """In the shape of what `nvidia-ctk cdi generate` writes."""
    options = ["ro", "nosuid", "nodev", "rbind", "rprivate"]
    shared = {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [{"path": "/dev/nvidia-uvm"}],
        "mounts": [
            {"hostPath": path, "containerPath": path, "options": options}
            for path in (LIBRARY, _SOCKET)
        ],
        "hooks": [_hook("disable-device-node-modification"), _hook("update-application-profile")],
    }
    devices = [{"name": uuid, "containerEdits": _edits(minor)} for minor, uuid in enumerate(UUIDS)]
    kind = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu"}
    return {**kind, "devices": devices, "containerEdits": shared}


def _edits(minor):
    link = f"../card{minor}::/dev/dri/by-path/pci-0000:{minor:02x}:00.0-card"
    return {
        "deviceNodes": [{"path": f"/dev/nvidia{minor}"}, {"path": f"/dev/dri/card{minor}"}],
        "hooks": [_hook("create-symlinks", "--link", link)],
    }
