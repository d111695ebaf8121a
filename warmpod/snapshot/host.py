"""What a snapshot needs of the machine that restores it."""

from enum import Enum

import msgspec


class GpuSharing(Enum):
    """What GPU memory a container's processes share, as its pod declares it."""

    NONE = "none"
    IPC = "ipc"


class Gpu(msgspec.Struct, frozen=True):
    uuid: str
    # The N of /dev/nvidiaN.
    minor: int
    model: str

    @property
    def device(self) -> str:
        return f"/dev/nvidia{self.minor}"


class Host(msgspec.Struct, frozen=True):
    architecture: str
    cpu_features: tuple[str, ...]
    kernel: str
    criu: str
    gpu_models: tuple[str, ...] = ()
    driver: str = ""


def misfits(source: Host, here: Host) -> list[str]:
    """Why a snapshot made on `source` cannot be restored `here`. Empty if it can."""
    exact = {
        "architecture": (source.architecture, here.architecture),
        "kernel": (source.kernel, here.kernel),
        "CRIU": (source.criu, here.criu),
        "GPU model": (", ".join(source.gpu_models), ", ".join(here.gpu_models)),
        "driver": (source.driver, here.driver),
    }
    found = [
        f"{name} is {ours or 'none'}, not {theirs or 'none'}"
        for name, (theirs, ours) in exact.items()
        if theirs != ours
    ]
    if lacking := sorted(set(source.cpu_features) - set(here.cpu_features)):
        found.append(f"the CPU lacks {', '.join(lacking)}")
    return found
