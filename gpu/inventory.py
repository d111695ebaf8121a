"""The one adapter for NVML."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any

import pynvml

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.gpu.libraries import Libraries
from warmpod.gpu.messages import Device, Inventory
from warmpod.snapshot.host import Gpu

_CANNOT_TELL = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_START_ERRORS = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "its kernel module is not loaded; load it, or wait for"
    " the driver's installer to finish",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "its kernel module has another version; reboot the"
    " node, or set gpu.driver_root",
}


def read(found: Libraries) -> Inventory:
    _start(found.nvml)
    version = pynvml.nvmlSystemGetDriverVersion()
    if found.version not in (version, ""):
        raise SnapshotError(
            Reason.NODE_NOT_SET_UP,
            f"{printable(found.cuda)} is {found.version}, and the loaded driver is"
            f" {printable(version)}; install the driver again, or set gpu.driver_root",
        )
    devices = tuple(_device(index) for index in range(pynvml.nvmlDeviceGetCount()))
    return Inventory(version, devices, found.cuda)


def utilisation(found: Libraries) -> dict[int, int]:
    """By pid: the most of any GPU's time that a process has had in the last second, in percent."""
    _start(found.nvml)
    since = int((time.time() - 1) * 1e6)
    shares: dict[int, int] = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
        except pynvml.NVMLError as error:
            # It has no samples of a GPU that nobody has used.
            if error.value not in (*_CANNOT_TELL, pynvml.NVML_ERROR_NOT_FOUND):
                raise
            continue
        for sample in samples:
            busiest = max(sample.smUtil, sample.encUtil, sample.decUtil)
            shares[sample.pid] = max(shares.get(sample.pid, 0), busiest)
    return shares


@functools.cache
def _start(library: str) -> None:
    """NVML stays open until this process exits, so GPUs without persistence mode start once."""
    # pynvml asks the loader for the library by name, and is given the one already loaded.
    ctypes.CDLL(library)
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        why = _START_ERRORS.get(error.value, f"NVML gave error {error.value}; check nvidia-smi")
        detail = f"the driver of {printable(library)} does not work: {why}"
        raise SnapshotError(Reason.NODE_NOT_SET_UP, detail) from None


def _device(index: int) -> Device:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    gpu = Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        minor=pynvml.nvmlDeviceGetMinorNumber(handle),
        model=pynvml.nvmlDeviceGetName(handle),
    )
    mig = _if_supported(pynvml.nvmlDeviceGetMigMode, handle)
    # Its memory and processes belong to its slices.
    if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        return Device(gpu, 0, 0, is_mig=True)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    processes = {
        process.pid: process.usedGpuMemory
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        if process.usedGpuMemory is not None
    }
    return Device(
        gpu,
        memory.free,
        memory.used,
        processes,
        is_mps=bool(_if_supported(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)),
        is_persistent=bool(_if_supported(pynvml.nvmlDeviceGetPersistenceMode, handle)),
    )


def _if_supported(query: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return query(handle)
    except pynvml.NVMLError as error:
        if error.value in _CANNOT_TELL:
            return None
        raise
