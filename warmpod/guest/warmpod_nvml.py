"""Closes NVML for the pause, in an engine's process that has no CUDA context.

PyTorch counts GPUs with NVML, and never shuts it down. The process then holds the driver's device
files, which CRIU refuses. The driver's checkpoint closes them only in a process that uses CUDA.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_USERS = 100_000


class Nvml:
    def __init__(self) -> None:
        self._library: Any = None
        # NVML counts its users. This many have yet to get it back.
        self.closed = 0

    def close(self) -> str:
        cuda: Any = sys.modules.get("torch.cuda")
        if cuda and cuda.is_initialized():
            return ""
        ctypes = __import__("ctypes")
        try:
            self._library = ctypes.CDLL("libnvidia-ml.so.1", os.RTLD_NOLOAD)
        except OSError:
            return ""
        count = ctypes.byref(ctypes.c_uint())
        # nvmlShutdown reports success even when nothing is open, so another call must tell.
        while self.closed < _MOST_USERS and not self._library.nvmlDeviceGetCount_v2(count):
            self._call("nvmlShutdown")
            self.closed += 1
        return "closed" if self.closed else ""

    def reopen(self) -> None:
        while self.closed:
            self._call("nvmlInit_v2")
            self.closed -= 1

    def _call(self, name: str) -> None:
        error = getattr(self._library, name)()
        if error:
            raise OSError(f"{name} gave error {error}")
