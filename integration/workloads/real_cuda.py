"""Starts NVIDIA's own libcuda, whose cuInit finds no GPU and starts the restore thread anyway."""

import ctypes
import os

from serve import serve

RESULT = ctypes.CDLL(os.environ.get("LIBCUDA", "libcuda.so.1")).cuInit(0)
# So that it is taken for a process that uses its GPU.
if os.environ.get("HOLDS"):
    os.open(os.environ["HOLDS"], os.O_PATH)


def result():
    return RESULT


def descriptors():
    """A call from another version of the library makes the thread open pipes by the hundred."""
    return len(os.listdir("/proc/self/fd"))


serve(result, descriptors)
