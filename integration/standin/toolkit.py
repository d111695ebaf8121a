"""What NVIDIA's container runtime and hooks do in CDI mode. Runs inside the node."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

CDI_SPEC = Path("/etc/cdi/stand-in.json")
CONFIG = Path("/etc/nvidia-container-runtime/config.toml")
REQUESTS = "/var/run/nvidia-container-devices/"


def edit(*arguments):
    file = Path(arguments[arguments.index("--bundle") + 1], "config.json")
    spec = json.loads(file.read_text())
    variables = dict(entry.split("=", 1) for entry in spec["process"]["env"])
    names = [m["destination"] for m in spec["mounts"] if m["destination"].startswith(REQUESTS)]
    names = [name.removeprefix(REQUESTS) for name in names]
    names = names or variables.get("NVIDIA_VISIBLE_DEVICES", "void").split(",")
    if CONFIG.exists() and 'mode = "legacy"' in CONFIG.read_text():
        hook = {"path": "/usr/local/bin/nvidia-container-runtime-hook"}
        spec.setdefault("hooks", {})["prestart"] = [hook]
    elif names != ["void"]:
        cdi = json.loads(CDI_SPEC.read_text())
        for edits in (cdi, *(device for device in cdi["devices"] if device["name"] in names)):
            _apply(edits["containerEdits"], spec, variables)
        spec["process"]["env"] = [f"{name}={value}" for name, value in variables.items()]
    file.write_text(json.dumps(spec))


def _apply(edits, spec, variables):
    variables.update(entry.split("=", 1) for entry in edits.get("env", []))
    for node in edits["deviceNodes"]:
        number = os.stat(node["path"]).st_rdev
        device = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
        spec["linux"].setdefault("devices", []).append({**node, **device, "fileMode": 0o666})
        spec["linux"]["resources"]["devices"].append({**device, "allow": True, "access": "rwm"})
    for mount in edits.get("mounts", []):
        places = {"source": mount["hostPath"], "destination": mount["containerPath"]}
        spec["mounts"].append({**places, "options": mount["options"]})
    for hook in edits["hooks"]:
        entry = {"path": hook["path"], "args": hook["args"]}
        spec.setdefault("hooks", {}).setdefault(hook["hookName"], []).append(entry)


def create_symlinks(root, *flags_and_links):
    for target, name in (link.split("::") for link in flags_and_links[1::2]):
        (root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        (root / name[1:]).symlink_to(target)


def update_application_profile(root):
    mask = sum(1 << os.minor(node.stat().st_rdev) for node in root.glob("dev/nvidia[0-9]*"))
    file = root / "etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f'{{"settings":["EGLVisibleDGPUDevices",{mask:#x}]}}')


def disable_device_node_modification(root):
    """The real one covers /proc/driver/nvidia/params, which only the real driver has."""
    scratch = root / f"run/nvidia-ctk-hook{uuid.uuid4()}"
    scratch.mkdir()
    subprocess.run(["/usr/bin/mount", "-t", "tmpfs", "-o", "size=9", "tmpfs", scratch], check=True)
    (scratch / "params").write_text("covered")
    subprocess.run(["/usr/bin/mount", "--bind", scratch / "params", root / "proc/misc"], check=True)


if sys.argv[1] == "edit":
    edit(*sys.argv[2:])
else:
    rootfs = Path(json.load(sys.stdin)["bundle"], "rootfs")
    globals()[sys.argv[1].replace("-", "_")](rootfs, *sys.argv[2:])
