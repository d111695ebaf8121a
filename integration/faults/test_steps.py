"""After a fault at any step, the pod runs or is gone as asked, and nothing is left behind.

By default each step and each fault is tried once. WARMPOD_FAULTS asks for that many at random.
"""

import os
import random

import pytest

from integration import cluster
from integration.faults import rig as rigs
from integration.faults.breakpoints import STEPS

COUNT = int(os.environ.get("WARMPOD_FAULTS", "0"))
SEED = int(os.environ.get("WARMPOD_FAULT_SEED", "1"))
# Pods that one fault strikes together, each at another step.
MOST_AT_ONCE = 12
ONCE_EACH = [
    ("kill-proxy", ["dump", "push-blob", "restore-memory"]),
    ("kill-worker", ["freeze", "publish", "pull-blob", "restore-processes", "committed"]),
    ("stop-worker", ["dump-pages", "save-files"]),
    ("kill-cuda-helper", ["gpu-checkpoint", "restore-gpu"]),
    ("kill-criu", ["dump-pages", "restore-processes"]),
    ("kill-containerd", ["rehearse", "push-ref"]),
    ("delete-pod", ["gpu-resume", "restore-files", "restore-hooks"]),
    ("fill-disk", ["save-files", "pack", "pull-manifest"]),
    ("cancel-call", ["wait-ready", "restore-gpu"]),
]

QUICK = ("kill-proxy", "kill-criu", "delete-pod")


def seeded():
    chance, left = random.Random(SEED), COUNT
    while left:
        fault, steps = chance.choice(sorted(rigs.FAULTS.items()))
        steps = chance.sample(steps, min(len(steps), MOST_AT_ONCE, left))
        left -= len(steps)
        yield fault, steps


ROUNDS = list(seeded()) or ONCE_EACH


@pytest.fixture(scope="module")
def rig(node):
    namespace = cluster.Namespace()
    with rigs.rig(namespace) as made:
        yield made
        namespace.delete()


def test_default_rounds_cover_every_step_and_fault():
    assert {step for _, steps in ONCE_EACH for step in steps} == set(STEPS)
    assert {fault for fault, _ in ONCE_EACH} == set(rigs.FAULTS)


def case(number, fault, steps):
    marks = () if fault in QUICK else pytest.mark.slow
    return pytest.param(fault, steps, id=f"{number}-{fault}", marks=marks)


@pytest.mark.parametrize(("fault", "steps"), [case(n, *each) for n, each in enumerate(ROUNDS)])
def test_fault(rig, fault, steps):
    rig.strike(fault, steps)
