"""CUDA checkpoint calls, the GPU inventory and device mapping."""
