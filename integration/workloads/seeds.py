"""Draws from NumPy and PyTorch, with seeds of its own choosing if it is given one."""

import gc
import random
import secrets
import sys

import numpy
import torch
from serve import serve

seed = int(sys.argv[1]) if sys.argv[1:] else None
generator = numpy.random.default_rng(seed)
own = torch.Generator().manual_seed(seed or secrets.randbits(32))
unseen = torch.Generator()
if seed:
    random.seed(seed)
    numpy.random.seed(seed)
else:
    unseen.seed()
torch.manual_seed(seed or secrets.randbits(32))


def draw():
    return {
        "random": random.random(),
        "numpy": numpy.random.random(),
        "numpy generator": generator.random(),
        "torch": torch.rand(2).tolist(),
        "torch generator": torch.rand(2, generator=own).tolist(),
        "seeded in C++": torch.rand(2, generator=unseen).tolist(),
    }


draw()
gc.freeze()
serve(draw)
