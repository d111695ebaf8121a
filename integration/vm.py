"""make test-vm: run integration tests in a Debian 12 guest, on cgroup v2 under systemd.

The guest has no network. It gets the node's software as the host has built it.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from integration import downloads
from integration.node import cache, debian, lifecycle, paths
from warmpod.api import toml

PACKAGES = ["dbus", "gcc", "libc6-dev", "linux-image-amd64", "python3", "systemd-sysv"]
TOOLS = [
    "boto3",
    "gguf",
    "grpcio-tools",
    "hatchling",
    "hypothesis",
    "py-rattler",
    "pytest",
    "pyyaml",
]
WORK = paths.CACHE / "vm"
NOT_HERE = [f"--ignore=integration/{name}" for name in ("engines", "install", "reboot")]
# A capture and a restore, a memory limit, a loan beyond it, a sleep, a resume and crun.
SHORT = [
    "integration/test_restore.py::test_replica_is_an_ordinary_container_with_the_donors_memory",
    "integration/test_process.py::test_replica_sees_its_own_cgroup_and_is_held_to_its_limit",
    "integration/test_loans.py"
    "::test_pod_is_captured_restored_and_put_to_sleep_and_gets_its_limit_back",
    "integration/test_sleep.py::test_disk_gives_the_ram_back_and_writes_only_what_has_changed",
    "integration/test_resume.py"
    "::test_bare_pod_resumes_on_its_node_without_a_store_and_in_place_of_its_hook",
    # Unlike most hosts of the test node, the guest has AppArmor.
    "integration/test_operator.py::test_crun_captures_restores_and_falls_back",
]
VERDICT = "pytest exited with status"
SERVICE = """[Unit]
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=oneshot
WorkingDirectory=/src
ExecStart=/bin/sh /src/run
StandardOutput=tty
StandardError=tty
TTYPath=/dev/ttyS0
"""


def has_kvm():
    """Some virtual machines have the device, but no hardware behind it."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return Path("/dev/kvm").exists() and bool(features & {"vmx", "svm"})


def system():
    project = toml.loads((paths.REPO / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *TOOLS]

    def build(folder):
        debian.bootstrap(folder, "bookworm", "apt", PACKAGES)
        site = folder / "usr/local/lib/python3.11/dist-packages"
        debian.pip("install", "3.11", "--target", site, *wanted)

    return cache.cached("vm", (PACKAGES, wanted), build)


def disk(arguments):
    downloads.fetch()
    built = cache.asked_for()
    root = WORK / "root"
    # Hard links, so nothing that exists may be written to.
    subprocess.run(["cp", "-al", system(), root], check=True)
    (inside := root / "var/cache/warmpod-node/software").mkdir(parents=True)
    for folder in built:
        subprocess.run(["cp", "-al", folder, f"{folder}.recipe", inside], check=True)
    shutil.copytree(paths.REPO, root / "src", ignore=shutil.ignore_patterns(".*", "build"))
    pytest = shlex.join(["python3", "-m", "pytest", "--color=no", "-v", "--tb=short", *arguments])
    patience = f"export WARMPOD_TEST_PATIENCE={1 if has_kvm() else 10}"
    script = (
        f"{patience}; uname -r; stat -fc %T /sys/fs/cgroup; {pytest}; echo {VERDICT} $?; sleep 1\n"
    )
    (root / "src/run").write_text(script)
    (root / "etc/systemd/system/tests.service").write_text(SERVICE)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, WORK / "disk", "20G"], check=True)
    return root


def qemu(root, disk, kernel_words, cores=2):
    """The command, but for its serial port. A reboot ends it."""
    (kernel,), (initrd,) = root.glob("boot/vmlinuz-*"), root.glob("boot/initrd.img-*")
    line = f"root=/dev/vda rw console=ttyS0 quiet panic=-1 {kernel_words}"
    line += " systemd.mask=serial-getty@ttyS0.service"
    machine = (
        ["-accel", "kvm", "-cpu", "host"] if has_kvm() else ["-accel", "tcg", "-cpu", "Nehalem"]
    )
    command = ["qemu-system-x86_64", *machine]
    command += ["-smp", str(cores), "-m", "6G", "-nic", "none", "-no-reboot"]
    command += ["-display", "none"]
    command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    return [*command, "-kernel", kernel, "-initrd", initrd, "-append", line]


def boot(root):
    command = [*qemu(root, WORK / "disk", "systemd.wants=tests.service"), "-serial", "stdio"]
    status = 1
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
        try:
            for raw in guest.stdout:
                print(text := raw.decode(errors="replace").rstrip(), flush=True)
                status = int(text.split()[-1]) if text.startswith(VERDICT) else status
        finally:
            guest.kill()
    return status


def main():
    with lifecycle.exclusive():
        shutil.rmtree(WORK, ignore_errors=True)
        WORK.mkdir()
        try:
            sys.exit(boot(disk([*(sys.argv[1:] or SHORT), *NOT_HERE])))
        finally:
            shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
