"""A Llama with random weights. Its last layer runs as a CUDA graph, into a pinned buffer."""

import hashlib

import torch
from transformers import LlamaConfig, LlamaForCausalLM

_TOKENS = 32
_LARGE = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
_SMALL = {"hidden_size": 512, "intermediate_size": 1376, "vocab_size": 2000}


def make(folder, device, size):
    shape = _LARGE if size >= 1 << 30 else _SMALL
    width = shape["hidden_size"]
    layer = 4 * width * width + 3 * width * shape["intermediate_size"]
    layers = max(1, round((size / 2 - 2 * width * shape["vocab_size"]) / layer))
    config = LlamaConfig(**shape, num_hidden_layers=layers, num_attention_heads=width // 128)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        model = LlamaForCausalLM(config)
    torch.set_default_dtype(torch.float32)
    model.save_pretrained(folder)
    del model
    # A fault in the lines below shows now, while another workload can still take this one's place.
    loaded = Model(folder, device)
    loaded.warm_up()
    if not loaded.logits(1) == loaded.logits(1) != loaded.logits(2):
        raise RuntimeError("the logits are not a function of the prompt")


class Model:
    def __init__(self, folder, device):
        self._device, self._has_gpu = device, device == "cuda"
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        self._model = model.to(device).eval().requires_grad_(False)
        shape = (1, _TOKENS)
        self._hidden = torch.zeros(*shape, model.config.hidden_size, dtype=torch.bfloat16).to(
            device
        )
        self._pinned = torch.zeros(*shape, model.config.vocab_size, pin_memory=self._has_gpu)
        self._replay = self._head

    def _head(self):
        self._logits = self._model.lm_head(self._hidden).float()

    def warm_up(self):
        """Only the head is captured: transformers' code may wait for the GPU, as no graph may."""
        self.logits(1)
        if self._has_gpu:
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                self._head()
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=side):
                self._head()
            self._replay = graph.replay

    def logits(self, prompt):
        seeded = torch.Generator().manual_seed(prompt)
        tokens = torch.randint(self._model.config.vocab_size, (1, _TOKENS), generator=seeded)
        body = self._model.model(input_ids=tokens.to(self._device), use_cache=False)
        self._hidden.copy_(body.last_hidden_state)
        self._replay()
        self._pinned.zero_()
        self._pinned.copy_(self._logits, non_blocking=True)
        if self._has_gpu:
            torch.cuda.synchronize()
        if not self._pinned.isfinite().all():
            raise RuntimeError("the logits are not finite")
        return hashlib.sha256(self._pinned.numpy().tobytes()).hexdigest()[:32]
