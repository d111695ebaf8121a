"""The one adapter for the CUDA driver. Calls can hang, so only the helper process makes them."""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver as cuda

from warmpod.gpu.device_memory import raw_uuid
from warmpod.gpu.messages import DriverCall, DriverRequest, DriverResult


@functools.cache
def _load(library: str) -> None:
    """The bindings ask the loader for libcuda by name, and are given the one already loaded."""
    ctypes.CDLL(library)


def init(library: str) -> None:
    """Takes seconds. It makes no context, so it uses no GPU memory."""
    _load(library)
    (status,) = cuda.cuInit(0)
    if status:
        raise RuntimeError(f"cuInit gave error {int(status)}")


def call(library: str, request: DriverRequest, pid: int) -> DriverResult:
    _load(library)
    function = getattr(cuda, request.call.value)
    if request.call in (DriverCall.FIND, DriverCall.STATE):
        status, value = function(pid)
        return DriverResult(int(status), 0 if status else int(value))
    (status,) = function(pid, _arguments(request))
    return DriverResult(int(status))


def _arguments(request: DriverRequest) -> Any:
    if request.call is DriverCall.LOCK:
        arguments = cuda.CUcheckpointLockArgs()
        arguments.timeoutMs = int(request.lock_timeout * 1000)
        return arguments
    if request.call is DriverCall.RESTORE and request.pairs:
        arguments = cuda.CUcheckpointRestoreArgs()
        arguments.gpuPairs = [_pair(old, new) for old, new in request.pairs]
        # The bindings do not derive the count from the list.
        arguments.gpuPairsCount = len(request.pairs)
        return arguments
    return None


def _pair(old: str, new: str) -> Any:
    pair = cuda.CUcheckpointGpuPair()
    # CUuuid.bytes is read-only.
    raw = b"".join(raw_uuid(name) for name in (old, new))
    ctypes.memmove(pair.getPtr(), raw, len(raw))
    return pair
