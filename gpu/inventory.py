"""The one adapter for NVML."""

from collections.abc import Callable
from typing import Any

import pynvml

from gpu.messages import Device, Inventory
from warmpod.host import Gpu

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_CANNOT_TELL = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def read() -> Inventory:
    """Empty on a machine without the NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return Inventory()
        raise
    try:
        devices = tuple(_device(index) for index in range(pynvml.nvmlDeviceGetCount()))
        return Inventory(pynvml.nvmlSystemGetDriverVersion(), devices)
    finally:
        pynvml.nvmlShutdown()


def _device(index: int) -> Device:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    gpu = Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        minor=pynvml.nvmlDeviceGetMinorNumber(handle),
        model=pynvml.nvmlDeviceGetName(handle),
    )
    # Its memory and processes belong to its slices.
    if _if_supported(pynvml.nvmlDeviceGetMigMode, handle)[:1] == [pynvml.NVML_DEVICE_MIG_ENABLE]:
        return Device(gpu, 0, 0, is_mig=True)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    processes = {
        process.pid: process.usedGpuMemory
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        if process.usedGpuMemory is not None
    }
    is_mps = bool(_if_supported(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle))
    return Device(gpu, memory.free, memory.used, processes, is_mps=is_mps)


def _if_supported(query: Callable[[Any], Any], handle: Any) -> list[Any]:
    try:
        return list(query(handle))
    except pynvml.NVMLError as error:
        if error.value in _CANNOT_TELL:
            return []
        raise
