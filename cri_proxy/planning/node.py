"""Facts about this node that a snapshot must fit."""

import functools
import os
import shutil
import subprocess

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.snapshot.host import Gpu, Host


def host(gpus: tuple[Gpu, ...], driver: str) -> Host:
    if not (criu := shutil.which("criu")):
        raise SnapshotError(Reason.NODE_NOT_SET_UP, "criu is not installed")
    machine = os.uname()
    return Host(
        architecture=machine.machine,
        cpu_features=_cpu_features(),
        kernel=machine.release,
        criu=_criu_version(criu, os.stat(criu).st_ctime_ns),
        gpu_models=tuple(gpu.model for gpu in gpus),
        driver=driver,
    )


@functools.cache
def _cpu_features() -> tuple[str, ...]:
    with open("/proc/cpuinfo") as lines:
        line = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return tuple(sorted(line.partition(":")[2].split()))


@functools.cache
def _criu_version(path: str, _changed: int) -> str:
    done = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=10)
    if done.returncode or len(words := done.stdout.split()) < 2:
        raise SnapshotError(Reason.NODE_NOT_SET_UP, f"{path} --version failed")
    return words[1]
