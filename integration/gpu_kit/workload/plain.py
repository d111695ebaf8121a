"""A model without torch. Its logits are a digest of the prompt and of the weights."""

import ctypes
import hashlib
import math
import os

import gpu_memory

_PROMPT_SIZE = 8
# Of larger weights it reads some whole layers, or each answer would take many seconds.
_MOST_READ = 512 << 20


def make(file, _device, width, layers):
    for _ in range(layers):
        file.write(os.urandom(2 * width**2))


class Model:
    def __init__(self, memory, _device, _parts):
        self._memory = memory

    def logits(self, prompt):
        # The prompt goes through the end of the cache, so the whole cache must be there.
        cache, size = self._memory.cache, ctypes.c_size_t(_PROMPT_SIZE)
        place, cached = cache.at(cache.size - _PROMPT_SIZE), (ctypes.c_char * _PROMPT_SIZE)()
        gpu_memory.call("cuMemcpyHtoD_v2", place, prompt.to_bytes(_PROMPT_SIZE, "little"), size)
        gpu_memory.call("cuMemcpyDtoH_v2", cached, place, size)
        digest = hashlib.sha256(cached)
        layers = self._memory.layers
        for layer in layers[:: math.ceil(len(layers) * layers[0].size / _MOST_READ)]:
            for block in self._memory.blocks(layer):
                digest.update(block)
        return digest.hexdigest()[:32]
