"""The one adapter for NVML."""

import pynvml

from gpu.messages import Device, Inventory
from warmpod.host import Gpu

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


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
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    processes = {
        process.pid: process.usedGpuMemory
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        if process.usedGpuMemory is not None
    }
    return Device(gpu, memory.free, memory.used, processes)
