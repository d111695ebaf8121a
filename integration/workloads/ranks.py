"""Two torch.distributed processes. Each keeps a random tensor, and the first one serves."""

import os

import torch
import torch.distributed as distributed
from serve import serve


def step(factor):
    distributed.broadcast(factor, 0)
    total = own * factor
    distributed.all_reduce(total)
    parts = [torch.empty_like(own) for _ in range(2)]
    distributed.all_gather(parts, own)
    return total, parts


def all_reduce(factor):
    total, parts = step(torch.tensor(int(factor)))
    return {"total": total[:8].tolist(), "parts": [part[:8].tolist() for part in parts]}


distributed.init_process_group("gloo")
own = torch.randint(1000, (1 << 20,))
if os.environ["RANK"] == "0":
    all_reduce(1)
    serve(all_reduce)
while True:
    step(torch.tensor(0))
