"""The spawned process that has the model, and the front process's handle on it."""

import importlib
import math
import multiprocessing
import os
import time


def make(folder, device, name, size):
    """Writes weights of at least that size, unless an earlier try has done so."""
    import gpu_memory

    width, path = gpu_memory.width_for(size), os.path.join(folder, gpu_memory.WEIGHTS)
    if os.path.exists(path) and os.path.getsize(path) >= size:
        return
    with open(path, "wb") as file:
        importlib.import_module(name).make(file, device, width, math.ceil(size / (2 * width**2)))


class Engine:
    """`name` is a module with a Model. `parts` are the optional parts that it is to use."""

    def __init__(self, folder, device, name, parts):
        context = multiprocessing.get_context("spawn")
        self._line, theirs = context.Pipe()
        process = context.Process(
            target=_serve, args=(theirs, folder, device, name, parts), daemon=True
        )
        process.start()
        # Otherwise nothing would tell that the engine has died.
        theirs.close()
        self.pid, self.moments = process.pid, self._line.recv()

    def call(self, name, *arguments):
        self._line.send((name, arguments))
        return self._line.recv()


def _serve(line, folder, device, name, parts):
    import gpu_memory

    module = importlib.import_module(name)
    moments = {"import": time.monotonic()}
    memory = gpu_memory.Memory(folder)
    moments["load"] = time.monotonic()
    model, cache = module.Model(memory, device, parts), memory.cache
    calls = {"logits": model.logits, "release": cache.release, "allocate": cache.allocate}
    line.send(moments)
    while True:
        call, arguments = line.recv()
        line.send(calls[call](*arguments))
