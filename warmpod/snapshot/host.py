"""The host part of the key: what a snapshot needs of the machine that restores it."""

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


def misfits(donor: Host, here: Host) -> list[str]:
    """Why a snapshot made on `donor` cannot be restored `here`. Empty if it can."""
    exact = {
        "architecture": (donor.architecture, here.architecture),
        "kernel": (donor.kernel, here.kernel),
        "CRIU": (donor.criu, here.criu),
        "GPU model": (", ".join(donor.gpu_models), ", ".join(here.gpu_models)),
        "driver": (donor.driver, here.driver),
    }
    found = [
        f"{name} is {ours or 'none'}, not {theirs or 'none'}"
        for name, (theirs, ours) in exact.items()
        if theirs != ours
    ]
    if lacking := sorted(set(donor.cpu_features) - set(here.cpu_features)):
        found.append(f"the CPU lacks {', '.join(lacking)}")
    return found
