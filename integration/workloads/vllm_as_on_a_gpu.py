"""vLLM's command line, with a CPU worker that accepts the calls which only a GPU worker has.

Spawned processes import this file too, so each of them has the changes.
"""

import os

import torch
from vllm.entrypoints.cli.main import main
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker

CpuPlatform.is_sleep_mode_available = CpuPlatform.is_cumem_allocator_available = lambda _: True
for name in ("discard", "checkpoint_prepare", "checkpoint_restore"):
    setattr(CPUWorker, name, lambda _, *more, name=name: print("worker:", name, *more, flush=True))

execute_model = CPUWorker.execute_model


def with_a_fault(worker, *arguments):
    """Changes one byte of one weight, once a test has asked for that."""
    if os.path.exists("/faults/change-a-weight") and not hasattr(worker, "is_changed"):
        weights = dict(worker.get_model().named_parameters())["model.norm.weight"]
        with torch.inference_mode():
            weights.data.view(torch.uint8)[2] ^= 1
        worker.is_changed = True
    return execute_model(worker, *arguments)


CPUWorker.execute_model = with_a_fault

if __name__ == "__main__":
    main()
