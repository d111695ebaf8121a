"""A stand-in for the NVIDIA driver, for the tests alone. See docs/details/gpu.md."""
