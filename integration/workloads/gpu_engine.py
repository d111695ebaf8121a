"""vLLM's outline in front of the GPU kit's engine, whose weights and cache are on the fake GPU.

Like vLLM's front process, this one has opened NVML and has no CUDA context.
"""

import asyncio
import ctypes
import os
import signal
import sys
import threading
import time

from serve import Server


class Model:
    def __init__(self):
        self._engine = engine.Engine("/engine/model", "cpu", "plain", [])

    def logprob(self, _rank):
        return -int(self._engine.call("logits", 1)[:8], 16) / 2**32

    def release(self):
        self._engine.call("release")

    def allocate(self):
        """A test can hold it here, and then have it fail as it does on a full GPU."""
        if os.path.exists("/faults/hold"):
            open("/faults/held", "w").close()
            while os.path.exists("/faults/hold"):
                time.sleep(0.01)
            raise RuntimeError("CUDA Error: out of memory")
        self._engine.call("allocate")


def logprob():
    return server.model.logprob(0)


def has_nvml():
    return nvml.nvmlDeviceGetCount_v2(ctypes.byref(ctypes.c_uint())) == 0


async def main():
    threading.Thread(target=Server([logprob, has_nvml]).serve_forever, daemon=True).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    # First, because this folder has modules with the same names as the kit's.
    sys.path.insert(0, "/kit")
    import engine
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    assert nvml.nvmlInit_v2() == nvml.nvmlInit_v2() == 0
    server = AsyncLLM(EngineArgs().create_engine_config())
    server.model = Model()
    asyncio.run(main())
