"""Where a container sees warmpod's guest code."""

import os

from warmpod.linux import atomicfile

MOUNT = "/.warmpod"
MODULES = (
    "sitecustomize.py",
    "warmpod_adapters.py",
    "warmpod_agent.py",
    "warmpod_clocks.py",
    "warmpod_engines.py",
    "warmpod_entropy.py",
    "warmpod_ids.py",
    "warmpod_imports.py",
    "warmpod_misses.py",
    "warmpod_names.py",
    "warmpod_nvml.py",
    "warmpod_program.py",
    "warmpod_ray.py",
    "warmpod_seeds.py",
    "warmpod_sglang.py",
    "warmpod_sharing.py",
    "warmpod_start.py",
    "warmpod_vllm.py",
)
# Part of the fingerprint, because a snapshot's memory holds the source pod's agent. Change it only
# when warmpod can no longer talk to such an agent: every workload is then captured again.
PROTOCOL = "3ef4decf888a"
_SOURCE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "guest")


def read(name: str) -> bytes:
    return atomicfile.read_bytes(os.path.join(_SOURCE, name))
