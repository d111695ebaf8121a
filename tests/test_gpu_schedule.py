"""The GPUs' queue, by example and in seeded simulations of a node."""

import random
from dataclasses import dataclass

import pytest

from warmpod.gpu.schedule import UNKNOWN, Holder, decide
from warmpod.lifecycle.state import GpuClaim

TURN, NOW = 5, 100


def claim(size, since=NOW, **more):
    return GpuClaim({"a": size}, since, **more)


def idle(size, last_used=0):
    return Holder({"a": size}, True, last_used, 0)


def busy(size, awake_since=0):
    return Holder({"a": size}, False, NOW, awake_since)


COLD = claim(UNKNOWN, is_cold=True)
EXAMPLES = {
    "what fits is granted": (10, {"x": claim(10)}, {"h": idle(5)}, "x", ""),
    "the least recently used sleeps": (
        0,
        {"x": claim(5)},
        {"h": idle(5, 2), "i": idle(5, 1)},
        "",
        "i",
    ),
    "a busy one is spared at first": (0, {"x": claim(5)}, {"h": busy(5)}, "", ""),
    "and then gives way": (0, {"x": claim(5, NOW - TURN)}, {"h": busy(5)}, "", "h"),
    "unless it has just woken": (0, {"x": claim(5, 0)}, {"h": busy(5, NOW - 1)}, "", ""),
    "none overtakes": (4, {"x": claim(5, 99), "y": claim(1)}, {"h": busy(5)}, "", ""),
    "except one that cannot fit": (4, {"x": claim(50, 9), "y": claim(1)}, {"h": idle(5)}, "y", ""),
    "a pause keeps its memory": (
        9,
        {"x": claim(5), "p": claim(5, is_granted=True)},
        {"h": idle(5)},
        "",
        "",
    ),
    "a stop takes free room": (5, {"x": claim(5, is_stopping=True)}, {}, "x", ""),
    "and nobody's place": (0, {"x": claim(5, 0, is_stopping=True)}, {"h": idle(5)}, "", ""),
    "and comes last": (5, {"x": claim(5, 0, is_stopping=True), "y": claim(5)}, {}, "y", ""),
    "all idle ones sleep for a cold start": (
        9,
        {"x": COLD},
        {"h": idle(1), "i": idle(1)},
        "",
        "hi",
    ),
    "but no busy one": (9, {"x": claim(UNKNOWN, 0, is_cold=True)}, {"h": busy(1)}, "x", ""),
    "cold starts load together": (9, {"x": COLD, "y": COLD}, {}, "xy", ""),
    "and a wake waits for them": (9, {"x": COLD, "y": claim(1, NOW + 1)}, {}, "x", ""),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_decision(name):
    free, claims, holders, granted, sleeping = EXAMPLES[name]

    assert decide({"a": free}, claims, holders, NOW, TURN) == (tuple(granted), tuple(sleeping))


SIZE, GPUS, LONGEST_STEP = 100, "abc", 3


@dataclass
class Model:
    needs: dict
    # The chance, in each second, that a request arrives.
    load: float
    state: str = "asleep"
    since: int = 0
    # When the step that it is in ends.
    until: int = 0
    last_used: int = -10
    # How much of its memory the driver shows as used.
    share: float = 0


class Node:
    """Copies take seeded times, sleeps fail half-way, and captures pause models at random."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.models = {f"m{n}": self._model() for n in range(self.random.randint(2, 8))}
        self.now = 0

    def _model(self):
        gpus = self.random.sample(GPUS[: self.random.randint(2, 3)], self.random.randint(1, 2))
        needs = {gpu: self.random.randint(10, SIZE) for gpu in gpus}
        return Model(needs, self.random.choice([0.02, 0.3, 1]))

    def enter(self, model, state, share):
        model.state, model.since, model.share = state, self.now, share
        model.until = self.now + self.random.randint(1, LONGEST_STEP)

    def tick(self):
        self.now += 1
        for model in self.models.values():
            self._advance(model)
        decision = decide(self._free(), self._claims(), self._holders(), self.now, TURN)
        for name in decision.granted:
            assert self.models[name].state == "waiting"
            self.enter(self.models[name], "waking", 0)
        for name in decision.put_to_sleep:
            assert self.models[name].state == "awake"
            self.enter(self.models[name], "leaving", 1)

    def _advance(self, model):
        is_asked = self.random.random() < model.load
        if model.state == "asleep" and is_asked:
            self.enter(model, "waiting", 0)
        elif model.state == "awake":
            model.last_used = self.now if is_asked else model.last_used
            if self.random.random() < 0.005:
                self.enter(model, "paused", 0)
        elif model.state in ("waking", "leaving", "paused"):
            model.share = self.random.random()
            if self.now >= model.until:
                has_left = model.state == "leaving" and self.random.random() < 0.9
                self.enter(model, "asleep" if has_left else "awake", 0 if has_left else 1)
                model.last_used = self.now

    def _free(self):
        models = self.models.values()
        return {gpu: SIZE - sum(int(m.needs.get(gpu, 0) * m.share) for m in models) for gpu in GPUS}

    def _claims(self):
        return {
            name: GpuClaim(model.needs, model.since, is_granted=model.state != "waiting")
            for name, model in self.models.items()
            if model.state not in ("asleep", "awake")
        }

    def _holders(self):
        return {
            name: Holder(model.needs, model.last_used < self.now, model.last_used, model.since)
            for name, model in self.models.items()
            if model.state == "awake"
        }


@pytest.mark.parametrize("seed", range(60))
def test_never_more_than_fits_and_nobody_waits_for_ever(seed):
    node = Node(seed)
    # Each model ahead takes a turn, and may have to be asked to leave more than once.
    longest_wait = len(node.models) * 2 * (TURN + 2 * LONGEST_STEP)
    wakes = 0

    for _ in range(600):
        node.tick()

        models = node.models.values()
        placed = [model for model in models if model.state not in ("asleep", "waiting")]
        assert all(sum(model.needs.get(gpu, 0) for model in placed) <= SIZE for gpu in GPUS)
        assert all(node.now - m.since < longest_wait for m in models if m.state == "waiting")
        wakes += sum((model.state, model.since) == ("waking", node.now) for model in models)
    assert wakes >= len(node.models)
