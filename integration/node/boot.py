"""The node's first process: give the new namespaces a root filesystem, then become its init."""

import json
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

from integration.node import cgroups, paths
from warmpod.linux import syscalls, userfault

ROOT = paths.STATE / "root"
CAP_SYS_RESOURCE = 24
CLONE_NEWCGROUP = 0x02000000
DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "kmsg": (1, 11),
    "tty": (5, 0),
}
# The kubelet sets these for the whole machine. It gets private files that already agree with it.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def mount(source, inside, *options):
    target = ROOT / inside.lstrip("/")
    if not target.exists():
        target.mkdir(parents=True)
    subprocess.run(["mount", "--no-mtab", *options, str(source), str(target)], check=True)


def mount_root(system):
    for name in ("upper", "work", "var/lib", "var/log"):
        (paths.STATE / name).mkdir(parents=True, exist_ok=True)
    layers = f"lowerdir={paths.SOFTWARE}/{system},upperdir={paths.STATE}/upper"
    mount("overlay", "/", "-t", "overlay", "-o", f"{layers},workdir={paths.STATE}/work")
    # Containers' writable layers cannot live on an overlay themselves.
    mount(paths.STATE / "var/lib", "/var/lib", "--bind")
    mount(paths.LOGS, "/var/log", "--bind")
    mount(paths.REPO, paths.INSIDE_REPO, "--bind", "-o", "ro")
    mount(paths.SOFTWARE, paths.INSIDE_SOFTWARE, "--bind", "-o", "ro")
    mount("proc", "/proc", "-t", "proc")
    # A user namespace may mount proc and sysfs only where each is visible with nothing on top.
    mount("proc", "/opt/whole/proc", "-t", "proc")
    mount("sysfs", "/opt/whole/sys", "-t", "sysfs", "-o", "ro")
    mount("sysfs", "/sys", "-t", "sysfs", "-o", "ro")
    mount("tmpfs", "/run", "-t", "tmpfs", "-o", "mode=755")
    for name, value in KUBELET_SYSCTLS.items():
        private = paths.STATE / f"sysctl.{name.replace('/', '.')}"
        private.write_text(f"{value}\n")
        mount(private, f"/proc/sys/{name}", "--bind")


def mount_devices():
    mount("tmpfs", "/dev", "-t", "tmpfs", "-o", "mode=755")
    for name, number in DEVICES.items():
        os.mknod(ROOT / "dev" / name, stat.S_IFCHR, os.makedev(*number))
        (ROOT / "dev" / name).chmod(0o666)
    if os.path.exists(userfault.DEVICE):
        number = os.stat(userfault.DEVICE).st_rdev
        os.mknod(ROOT / "dev/userfaultfd", stat.S_IFCHR | 0o600, number)
    mount("devpts", "/dev/pts", "-t", "devpts", "-o", "newinstance,ptmxmode=666")
    mount("tmpfs", "/dev/shm", "-t", "tmpfs")
    (ROOT / "dev/ptmx").symlink_to("pts/ptmx")
    (ROOT / "dev/fd").symlink_to("/proc/self/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        (ROOT / "dev" / name).symlink_to(f"/proc/self/fd/{number}")


def mount_cgroups(folders):
    """Bind mounts, because mounting cgroup2 afresh would reset its options for the whole host."""
    if cgroups.is_v2():
        mount(folders[""], "/sys/fs/cgroup", "--bind")
        leaf = Path(folders[""]) / "init"
        leaf.mkdir()
        cgroups.join([leaf])
        cgroups.enable_controllers(leaf.parent)
        return
    mount("tmpfs", "/sys/fs/cgroup", "-t", "tmpfs", "-o", "mode=755")
    for controllers, folder in folders.items():
        name = controllers.removeprefix("name=") or "unified"
        mount(folder, f"/sys/fs/cgroup/{name}", "--bind")
        if "," in name:
            for alias in name.split(","):
                (ROOT / "sys/fs/cgroup" / alias).symlink_to(name)


def let_criu_read_limits():
    """See limits.c."""
    effective = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    if int(effective, 16) >> CAP_SYS_RESOURCE & 1:
        return
    library, source = "usr/local/lib/limits.so", Path(__file__).with_name("limits.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", ROOT / library, source, "-ldl"], check=True)
    script = ROOT / "usr/local/bin/criu"
    script.write_text(f'#!/bin/sh\nLD_PRELOAD=/{library} exec /usr/sbin/criu "$@"\n')
    script.chmod(0o755)


def main():
    # Here and not in `unshare`, which stays behind: on v2 the top cgroup must end up empty.
    folders, system, init = json.loads(sys.argv[1]), *sys.argv[2:]
    cgroups.join(folders.values())
    syscalls.call("unshare", CLONE_NEWCGROUP)
    mount_root(system)
    let_criu_read_limits()
    mount_devices()
    mount_cgroups(folders)
    socket.sethostname(paths.NAME)
    os.chdir(ROOT)
    os.makedirs("old-root", exist_ok=True)
    subprocess.run(["pivot_root", ".", "old-root"], check=True)
    os.environ.clear()
    os.environ.update(paths.INSIDE_ENV)
    subprocess.run(["umount", "--lazy", "/old-root"], check=True)
    subprocess.run(["mount", "--make-rshared", "/"], check=True)
    os.chdir(paths.INSIDE_REPO)
    os.execvp("python3", ["python3", "-B", "-m", init])


if __name__ == "__main__":
    main()
