"""Gives a restored Python process its own variables and random numbers, and runs its hooks.

warmpod signals the main thread while the restored process is still stopped, so the handler runs
before the program's next line. There is a thread only while a hook runs, and nothing is imported
on the program's behalf but `random`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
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
    from collections.abc import Callable
    from typing import Any

# A real-time signal that no common runtime claims.
SIGNAL = 61
MARK = "agent.mark"
ORDERS = "agent.orders"
ANSWERS = "agent.sock"

# NumPy and PyTorch keep only the seed, not where it came from. They draw 53 bits or more from the
# system, and people choose small numbers.
_LARGEST_CHOSEN_SEED = 2**32 - 1
# Taken now, before gevent or eventlet can replace it.
_start_thread = _thread.start_new_thread


class Agent:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._is_busy = self._is_renewed = False
        orders = self._orders()
        self._given: dict[str, str] = orders["environment"]
        self._last_task = ""
        self._engines = __import__("warmpod_engines").Engines(orders["has_gpus"], _instances)
        self._unseeded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numpy_generators: list[Any] = []
        # The mapping shows in /proc/PID/maps, survives fork and ends at exec. So does the handler.
        with open(os.path.join(folder, MARK), "rb") as mark:
            self._mark = mmap.mmap(mark.fileno(), 0, prot=mmap.PROT_READ)
        self._follow_seeding()
        _signal.signal(SIGNAL, self._on_signal)
        sys.meta_path.insert(0, self._engines)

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
        # warmpod repeats the signal until it has an answer.
        if self._is_busy:
            return
        self._is_busy = True
        try:
            orders = self._orders()
            if "task" in orders:
                self._begin(*orders["task"])
            else:
                self._take_identity(orders)
                self._answer("ok")
        except Exception as error:  # noqa: BLE001 - warmpod falls back, with this cause
            self._answer(f"{type(error).__name__}: {error}")
        finally:
            self._is_busy = False

    def _answer(self, text: str) -> None:
        # The C module, because gevent and eventlet replace the Python one.
        line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        with suppress(OSError):
            # With many processes, warmpod's queue can be full for a moment.
            line.settimeout(1)
            line.connect(os.path.join(self._folder, ANSWERS))
            line.send(text.encode(errors="replace")[:1000])
        line.close()

    def _take_identity(self, orders: dict[str, Any]) -> None:
        if not orders["restored"]:
            # A walk of the whole heap, so the source pod does it once for all restored pods.
            kind = getattr(sys.modules.get("numpy.random"), "BitGenerator", None)
            self._numpy_generators = _instances(kind) if kind else []
        elif not self._is_renewed:
            self._refresh_environment(orders["environment"])
            self._reseed()
            self._is_renewed = True

    def _begin(self, task: str, verb: str, *arguments: str) -> None:
        """Use a thread, because the interrupted program may hold a lock that the work needs."""
        if task == self._last_task:
            return
        self._last_task = task
        if verb in ("describe", "sharing"):
            self._answer(f"{task} done {getattr(self._engines, verb)()}")
            return
        asyncio = sys.modules.get("asyncio")
        loop = asyncio._get_running_loop() if asyncio else None

        def carry_out() -> None:
            try:
                work = self._work(verb, *arguments)
                result = _finished(work(), loop) if work else None
                state = f"done {result if verb == 'release' else ''}" if work else "absent"
            except BaseException as error:  # noqa: BLE001 - warmpod reports it
                state = f"failed {type(error).__name__}: {error}"
            self._answer(f"{task} {state}")

        self._answer(f"{task} begun")
        _start_thread(carry_out, ())

    def _work(self, verb: str, *arguments: str) -> Callable[[], Any] | None:
        """Returns None if the request does not concern this process."""
        engines = self._engines
        if verb == "release":
            servers = engines.servers()
            return (lambda: engines.release(servers)) if servers else None
        if verb == "bring-back":
            return engines.bring_back if engines.is_released else None
        found: Any = sys.modules.get(arguments[0])
        for name in arguments[1].split("."):
            found = None if found is None else getattr(found, name, None)
        return found  # type: ignore[no-any-return]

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
            # Not torch.seed(), which takes 0.1 s to note the seed for each unused kind of device.
            seed = torch.default_generator.seed()
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(seed)
        if "_ssl" in sys.modules:
            sys.modules["_ssl"].RAND_add(os.urandom(48), 48.0)


def _instances(kind: type) -> list[Any]:
    # gc.freeze() hides objects from the walk, and servers often call it.
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    found = [item for item in gc.get_objects() if issubclass(type(item), kind)]
    if was_frozen:
        gc.freeze()
    return found


def _finished(result: Any, loop: Any) -> Any:
    """A coroutine belongs on the main thread's event loop, if that thread runs one."""
    if type(result).__name__ != "coroutine":
        return result
    asyncio = __import__("asyncio")
    return asyncio.run_coroutine_threadsafe(result, loop).result() if loop else asyncio.run(result)


def start(folder: str) -> None:
    # The signal module keeps the handler, and with it the agent, alive.
    Agent(folder)
