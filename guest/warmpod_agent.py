"""Gives a restored Python process its own variables and random numbers.

The shim signals the main thread while the restored process is still stopped, so the handler runs
before the program's next line. There is no thread, and nothing is imported on the program's behalf
but `random`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import mmap
import os
import random
import sys
import weakref
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A real-time signal that no common runtime claims.
SIGNAL = 61
MARK = "agent.mark"
ORDERS = "agent.orders"
ANSWERS = "agent.sock"

# NumPy and PyTorch keep only the seed, not where it came from. They draw 53 bits or more from the
# system, and people choose small numbers.
_LARGEST_CHOSEN_SEED = 2**32 - 1


class Agent:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._is_busy = self._is_renewed = False
        self._given: dict[str, str] = self._orders()["environment"]
        self._unseeded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numpy_generators: list[Any] = []
        # The mapping shows in /proc/PID/maps, survives fork and ends at exec. So does the handler.
        with open(os.path.join(folder, MARK), "rb") as mark:
            self._mark = mmap.mmap(mark.fileno(), 0, prot=mmap.PROT_READ)
        self._follow_seeding()
        _signal.signal(SIGNAL, self._on_signal)

    def _orders(self) -> dict[str, Any]:
        with open(os.path.join(self._folder, ORDERS), "rb") as file:
            orders: dict[str, Any] = marshal.load(file)
        return orders

    def _follow_seeding(self) -> None:
        unseeded = self._unseeded
        real_seed = random.Random.seed

        def seed(self: Any, a: Any = None, *args: Any, **kwargs: Any) -> None:
            real_seed(self, a, *args, **kwargs)
            if a is None:
                unseeded[id(self)] = self
            else:
                unseeded.pop(id(self), None)

        shared = random.random.__self__  # type: ignore[attr-defined]
        random.Random.seed = seed  # type: ignore[method-assign]
        random.seed = shared.seed
        unseeded[id(shared)] = shared
        # Python reseeds the shared generator in a forked child, whatever the parent chose.
        os.register_at_fork(after_in_child=lambda: unseeded.update({id(shared): shared}))

    def _on_signal(self, *_: object) -> None:
        # The shim repeats the signal until it has an answer.
        if self._is_busy:
            return
        self._is_busy = True
        try:
            orders = self._orders()
            if not orders["restored"]:
                self._find_numpy_generators()
            elif not self._is_renewed:
                self._refresh_environment(orders["environment"])
                self._reseed()
                self._is_renewed = True
            answer = b"ok"
        except Exception as error:  # noqa: BLE001 - the shim falls back, with this cause
            answer = f"{type(error).__name__}: {error}".encode(errors="replace")[:200]
        # The C module, because gevent and eventlet replace the Python one.
        line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        with suppress(OSError):
            line.sendto(answer, _socket.MSG_DONTWAIT, os.path.join(self._folder, ANSWERS))
        line.close()
        self._is_busy = False

    def _refresh_environment(self, new: dict[str, str]) -> None:
        for name in {*self._given, *new}:
            # A value that the program set for itself stays.
            if os.environ.get(name) != self._given.get(name):
                continue
            if name in new:
                os.environ[name] = new[name]
            else:
                del os.environ[name]
        self._given = new
        if "platform" in sys.modules:
            sys.modules["platform"]._uname_cache = None  # type: ignore[attr-defined]

    def _find_numpy_generators(self) -> None:
        """A walk of the whole heap, so the donor does it once for all replicas."""
        kind = getattr(sys.modules.get("numpy.random"), "BitGenerator", None)
        if kind is None:
            return
        # gc.freeze() hides objects from the walk, and servers often call it.
        was_frozen = gc.get_freeze_count() > 0
        gc.unfreeze()
        self._numpy_generators = [item for item in gc.get_objects() if issubclass(type(item), kind)]
        if was_frozen:
            gc.freeze()

    def _reseed(self) -> None:
        for generator in list(self._unseeded.values()):
            random.Random.seed(generator)
        for generator in self._numpy_generators:
            entropy = getattr(generator._seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy > _LARGEST_CHOSEN_SEED:
                generator.state = type(generator)().state
        self._numpy_generators = []
        torch = sys.modules.get("torch")
        if torch is not None and torch.initial_seed() > _LARGEST_CHOSEN_SEED:
            torch.seed()
        if "_ssl" in sys.modules:
            sys.modules["_ssl"].RAND_add(os.urandom(48), 48.0)


def start(folder: str) -> None:
    # The signal module keeps the handler, and with it the agent, alive.
    Agent(folder)
