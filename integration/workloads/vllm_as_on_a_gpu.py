"""vLLM's command line, with a CPU worker that accepts the calls which only a GPU worker has.

Spawned processes import this file too, so each of them has the changes.
"""

from vllm.entrypoints.cli.main import main
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker

CpuPlatform.is_sleep_mode_available = CpuPlatform.is_cumem_allocator_available = lambda _: True
for name in ("discard", "checkpoint_prepare", "checkpoint_restore"):
    setattr(CPUWorker, name, lambda _, *more, name=name: print("worker:", name, *more, flush=True))

if __name__ == "__main__":
    main()
