"""make gpu-check: take a PyTorch process through gpu/ and back, on a real GPU.

It also checks each thing that the stand-in driver assumes of the real one. It needs no network and
no Kubernetes: only this checkout, and a Python that has the packages in NEEDED.
"""

import ctypes
import importlib.util
import sys

NEEDED = {"cuda": "cuda-bindings", "pynvml": "nvidia-ml-py", "msgspec": "msgspec", "torch": "torch"}


def main():
    try:
        ctypes.CDLL("libcuda.so.1")
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        sys.exit("gpu-check: this machine has no NVIDIA driver, so there is no GPU to check.")
    if missing := [name for module, name in NEEDED.items() if not importlib.util.find_spec(module)]:
        sys.exit(
            f"gpu-check: {sys.executable} lacks {', '.join(missing)}. Install with pip, put a copy"
            " on PYTHONPATH (pip install --target), or give another Python with PYTHON=."
        )
    from integration import driver_checks

    sys.exit(driver_checks.run([sys.executable, "-c", driver_checks.PYTORCH]))


if __name__ == "__main__":
    main()
