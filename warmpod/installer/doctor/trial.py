"""Capture and restore a tiny container, with the wrapper's own calls to the runtime and to CRIU.

python -m warmpod.installer.doctor.trial RUNTIME [--systemd-cgroup]

The container is the node's own shell, so it needs no image. It is a process of its own because the
runtime's calls inherit its streams, which must be pipes, as containerd's are.
"""

import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

from warmpod.installer import edits
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.linux import atomicfile, binds, tools
from warmpod.shim.oci import criu, spec
from warmpod.shim.oci.runc import Launch, Runc, RuncError

_TIMEOUT = 120
_SCRIPT = """
read token </proc/sys/kernel/random/uuid
trap 'echo $token >/out/remembered' USR1
echo $token >/out/born
while :; do sleep 0.05; done
"""
_PROFILE, _PROFILES = "cri-containerd.apparmor.d", "/sys/kernel/security/apparmor/profiles"
_SYSTEM = ("usr", "bin", "sbin", "lib", "lib64")


def main(runtime: str, *switches: str) -> None:
    top = tempfile.mkdtemp(prefix="warmpod-trial-", dir="/run")
    folder, name = StateDir(top), os.path.basename(top)
    run = ["run", "--detach", "--bundle", top, "--pid-file", f"{top}/pid", name]
    runc = Runc(
        folder, Launch(runtime, ("--root", f"{top}/state", *switches, *run)), stdio=(0, 1, 2)
    )
    action = "start"
    try:
        tools.link(folder.at("tools"))
        tools.put_first(folder.at("tools"))
        criu.configure_dump(folder)
        # Never empty: crun would take that for the top cgroup, and freeze all that is in it.
        bundle = _bundle(folder, f"system.slice:warmpod:{name}" if switches else f"/{name}")
        spec.write(top, bundle)
        runc.create()
        token = _written(f"{top}/out/born")
        action = "dump"
        with runc.frozen(), locked(folder.lock) as lock:
            runc.dump(f"{top}/images", spec.cgroups_mode(bundle), _TIMEOUT, lock)
        runc.delete()
        atomicfile.remove(f"{top}/pid")
        action = "restore"
        with binds.isolated():
            os.kill(runc.restore(f"{top}/images", spec.cgroups_mode(bundle)), signal.SIGUSR1)
        if _written(f"{top}/out/remembered") != token:
            sys.exit("the restored container does not remember what the first one knew")
    except RuncError as error:
        if action == "start":
            # The doctor shows the last line of errors, and the runtime has just written its own.
            sys.exit(1)
        sys.exit(f"the {action} failed: {criu.explain(folder, action, error)}")
    finally:
        with suppress(RuncError):
            runc.delete()
        # The node's folders are bound only in the container's own mount namespace.
        shutil.rmtree(top, ignore_errors=True)


def apparmor_profile() -> str:
    """The one that pods get. containerd loads it for the node's first pod."""
    with suppress(OSError):
        if f"\n{_PROFILE} (" in "\n" + atomicfile.read_text(_PROFILES):
            return _PROFILE
    return ""


def _bundle(folder: StateDir, cgroup: str) -> dict[str, Any]:
    root, out = f"{folder.path}/rootfs", f"{folder.path}/out"
    for path in (root, out):
        os.mkdir(path)
    mounts: list[dict[str, Any]] = [
        {"destination": "/proc", "type": "proc", "source": "proc"},
        {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
        {"destination": "/out", "type": "bind", "source": out, "options": ["bind"]},
    ]
    for path in (f"/{name}" for name in _SYSTEM):
        if os.path.islink(path):
            os.symlink(os.readlink(path), root + path)
        elif os.path.isdir(path):
            options = ["bind", "ro"]
            mounts.append({"destination": path, "type": "bind", "source": path, "options": options})
    return {
        "ociVersion": "1.0.2",
        "annotations": {"org.criu.config": folder.criu_config},
        "root": {"path": root},
        "process": {
            "args": ["/bin/sh", "-c", _SCRIPT],
            "cwd": "/",
            "env": ["PATH=/usr/bin:/bin"],
            "user": {"uid": 0, "gid": 0},
            # crun would ask AppArmor for a profile with an empty name.
            **({"apparmorProfile": profile} if (profile := apparmor_profile()) else {}),
        },
        "mounts": mounts,
        "linux": {
            "cgroupsPath": cgroup,
            "namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")],
        },
    }


def _written(path: str) -> bytes:
    deadline = time.monotonic() + _TIMEOUT / 4
    while not (content := edits.read(path)):
        if time.monotonic() > deadline:
            sys.exit("the container does not answer")
        time.sleep(0.02)
    return content


if __name__ == "__main__":
    main(*sys.argv[1:])
