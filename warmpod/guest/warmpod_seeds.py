"""Follows how each random generator was seeded, and reseeds those that the system seeded."""

from __future__ import annotations

import operator
import os
import random
import sys
import weakref
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from warmpod.guest import warmpod_program as program
    from warmpod.guest.warmpod_entropy import Entropy
    from warmpod.guest.warmpod_imports import Imports
else:
    import warmpod_program as program
    from warmpod_entropy import Entropy

# PyTorch seeds itself in C++, with 53 bits or more. A new torch.Generator has this constant.
_LARGEST_UNSEEN_CHOICE, _TORCH_DEFAULT = 2**40, 67280421310721
_MAX_KEPT = 100_000


class Seeds:
    def __init__(self, imports: Imports) -> None:
        self._entropy = Entropy(self._is_unseeded)
        self._unseeded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Hashes of the states that were saved from those, which a program may put back.
        self._saved: set[int] = set()
        # NumPy and PyTorch keep a generator's seed. Whether each large one was drawn.
        self._is_drawn: dict[int, bool] = {_TORCH_DEFAULT: False}
        # A RandomState keeps none. Its bit generator takes no weak reference, but its lock does.
        self._by_lock: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._found: list[Any] = []
        self._follow_random()
        imports.after["numpy.random"] = self._follow_numpy
        imports.after["torch.random"] = lambda m: program.observe(m, "manual_seed", self._note)

    def _follow_random(self) -> None:
        kind: Any = random.Random
        real_seed, real_get, real_set = kind.seed, kind.getstate, kind.setstate

        def mark(generator: Any, is_unseeded: bool) -> None:
            if is_unseeded:
                self._unseeded[id(generator)] = generator
            else:
                self._unseeded.pop(id(generator), None)

        def seed(generator: Any, a: Any = None, *args: Any, **kwargs: Any) -> None:
            real_seed(generator, a, *args, **kwargs)
            with suppress(Exception):
                mark(generator, a is None or self._entropy.is_drawn(sys._getframe(1), a))

        def getstate(generator: Any) -> Any:
            state = real_get(generator)
            if id(generator) in self._unseeded and len(self._saved) < _MAX_KEPT:
                self._saved.add(hash(state[1]))
            return state

        def setstate(generator: Any, state: Any) -> None:
            real_set(generator, state)
            mark(generator, hash(tuple(state[1])) in self._saved)

        shared = random.random.__self__  # type: ignore[attr-defined]
        for method in (seed, getstate, setstate):
            setattr(kind, method.__name__, method)
            setattr(random, method.__name__, getattr(shared, method.__name__))
        mark(shared, True)
        # Python reseeds the shared generator in a forked child, whatever the parent chose.
        os.register_at_fork(after_in_child=lambda: mark(shared, True))

    def _note(self, frame: FrameType, _: object, seed: Any) -> None:
        is_drawn = self._entropy.is_drawn(frame, seed)
        for number in _numbers(seed) if len(self._is_drawn) < _MAX_KEPT else ():
            if is_drawn or number > _LARGEST_UNSEEN_CHOICE:
                self._is_drawn.setdefault(number, is_drawn)

    def _follow_numpy(self, module: Any) -> None:
        """Its classes cannot be patched, but their code looks some helpers up at each call."""

        def note(frame: FrameType, _: object, seed: Any) -> None:
            if legacy.place == (id(frame), frame.f_lasti):
                legacy.place = 0, 0
                self._by_lock[legacy.lock] = self._entropy.is_drawn(frame, seed)
            else:
                self._note(frame, None, seed)

        def note_saved(_: FrameType, state: Any) -> None:
            if self._is_unseeded(shared) and len(self._saved) < _MAX_KEPT:
                self._saved.add(hash(state[1].tobytes()))

        def note_put_back(_: FrameType, __: object, state: Any) -> None:
            self._by_lock[shared._bit_generator.lock] = hash(state[1].tobytes()) in self._saved

        with suppress(AttributeError):
            shared, legacy = module.mtrand._rand, _Legacy(module.MT19937, note)
            program.observe(module.bit_generator, "_coerce_to_uint32_array", note)
            program.observe(module, "get_state", note_saved)
            program.observe(module, "set_state", note_put_back)
            module.mtrand._MT19937 = module._mt19937.operator = legacy

    def _is_unseeded(self, generator: Any) -> bool:
        if isinstance(generator, random.Random):
            return id(generator) in self._unseeded
        if hasattr(generator, "initial_seed"):
            seed = generator.initial_seed()
            return self._is_drawn.get(
                seed, seed > _LARGEST_UNSEEN_CHOICE or self._entropy.is_drawn(None, seed)
            )
        bits = getattr(generator, "_bit_generator", generator)
        if hasattr(bits, "lock") and bits.lock in self._by_lock:
            return self._by_lock[bits.lock]
        numbers = _numbers(getattr(getattr(bits, "_seed_seq", bits), "entropy", None))
        return any(self._is_drawn.get(n, n > _LARGEST_UNSEEN_CHOICE) for n in numbers)

    def find(self) -> None:
        """A walk of the whole heap, so the source pod does it once for all restored pods."""
        numpy: Any = sys.modules.get("numpy.random")
        torch: Any = sys.modules.get("torch")
        found: list[Any] = []
        if hasattr(numpy, "BitGenerator"):
            found += program.instances((numpy.BitGenerator, numpy.SeedSequence))
        if hasattr(torch, "default_generator"):
            found += [torch.default_generator, *program.held(torch.Generator)]
        self._found = list(filter(self._is_unseeded, found))

    def renew(self) -> None:
        for generator in list(self._unseeded.values()):
            random.Random.seed(generator)
        # Sequences first: later children are spawned from them.
        for item in sorted(self._found, key=lambda item: not hasattr(item, "entropy")):
            if hasattr(item, "entropy"):
                item.__init__(**{**item.state, "entropy": None})
            elif hasattr(item, "lock"):
                item.state = type(item)(item._seed_seq).state
            else:
                # Not torch.seed(), which takes 0.1 s to note the seed for each unused device.
                seed, torch = item.seed(), sys.modules["torch"]
                if item is torch.default_generator and torch.cuda.is_initialized():
                    torch.cuda.manual_seed_all(seed)
        self._found = []
        if "_ssl" in sys.modules:
            sys.modules["_ssl"].RAND_add(os.urandom(48), 48.0)


class _Legacy:
    """Stands in for the two helpers that a RandomState uses, in turn, when it is seeded.

    It makes or checks its MT19937. That passes the seed to operator.index, or makes a SeedSequence.
    """

    def __init__(self, kind: Any, note: Callable[[FrameType, Any, Any], None]) -> None:
        self._kind, self._note = kind, note
        # Where the latest such call came from, and the lock of its MT19937.
        self.place, self.lock = (0, 0), None

    def __call__(self, *seed: Any) -> Any:
        bits, frame = self._kind(*seed), sys._getframe(1)
        self.place, self.lock = (id(frame), frame.f_lasti), bits.lock
        return bits

    def __instancecheck__(self, bits: Any) -> bool:
        frame = sys._getframe(1)
        self.place, self.lock = (id(frame), frame.f_lasti), getattr(bits, "lock", None)
        return isinstance(bits, self._kind)

    def index(self, seed: Any) -> int:
        with suppress(Exception):
            self._note(sys._getframe(1), None, seed)
        return operator.index(seed)


def _numbers(seed: Any) -> list[int]:
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    parts = seed[:4] if isinstance(seed, (list, tuple)) else [seed]
    return [part for part in parts if isinstance(part, int) and part > 255]
