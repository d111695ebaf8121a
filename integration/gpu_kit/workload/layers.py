"""A model of dense layers with random weights, run as an engine runs one.

Each layer is a matrix product, a Triton kernel, and a write to the cache that is read back. One
CUDA graph holds all the layers, and NCCL reduces the result. On the CPU, in a rehearsal, Triton
interprets its kernel, gloo takes NCCL's place, and there is no graph.
"""

import hashlib

import torch
import torch.distributed as distributed
import triton
import triton.language as tl

_TOKENS = 8


@triton.jit
def add_and_normalise(update, state, result, width: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, width)
    row = tl.load(update + places) + tl.load(state + places)
    tl.store(result + places, row / tl.sqrt(tl.sum(row * row, axis=0) / width))


def make(file, device, width, layers):
    for _ in range(layers):
        weights = (torch.randn(width, width, device=device) / width**0.5).bfloat16()
        file.write(weights.view(torch.uint8).cpu().numpy())


class Model:
    def __init__(self, memory, device, parts):
        self._memory, self._has_gpu, self._width = memory, device == "cuda", memory.width
        self._state = torch.ones(_TOKENS, self._width, device=device)
        self._has_group = "nccl" in parts
        if self._has_group:
            # libuv would open an io_uring, which only warmpod hides, and stock CRIU cannot save.
            store = distributed.TCPStore("127.0.0.1", 0, 1, is_master=True, use_libuv=False)
            backend = "nccl" if self._has_gpu else "gloo"
            distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        if self._has_gpu:
            self._layers = [torch.as_tensor(layer, device=device) for layer in memory.layers]
            self._cache = torch.as_tensor(memory.cache, device=device)
            self._run = self._as_graph()
        else:
            self._cache = torch.empty(memory.cache.size, dtype=torch.uint8)
            self._run = self._on_cpu

    def _forward(self):
        slots = self._cache.view(torch.float32).view(-1, _TOKENS, self._width)
        state = self._state
        for number, layer in enumerate(self._layers):
            weights = layer.view(torch.bfloat16).view(self._width, self._width)
            update = (state.bfloat16() @ weights).float()
            slot = slots[number * len(slots) // len(self._layers)]
            add_and_normalise[(_TOKENS,)](update, state, slot, self._width)
            state = slot
        self._result = state.clone()

    def _as_graph(self):
        # The kernel is compiled, and cuBLAS has its workspace, before the graph's capture.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._forward()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            self._forward()
        return graph.replay

    def _on_cpu(self):
        copies = (b"".join(map(bytes, self._memory.blocks(layer))) for layer in self._memory.layers)
        self._layers = [torch.frombuffer(bytearray(copy), dtype=torch.uint8) for copy in copies]
        self._forward()

    def logits(self, prompt):
        seeded = torch.Generator().manual_seed(prompt)
        self._state.copy_(torch.randn(_TOKENS, self._width, generator=seeded))
        self._run()
        if self._has_group:
            distributed.all_reduce(self._result)
        if not self._result.isfinite().all():
            raise RuntimeError("the logits are not finite")
        # Rounding can hide a change in one weight. It cannot hide it from a sum of their bits.
        sums = torch.stack([layer.view(torch.int64).sum() for layer in self._layers])
        data = self._result.cpu().numpy().tobytes() + sums.cpu().numpy().tobytes()
        return hashlib.sha256(data).hexdigest()[:32]
