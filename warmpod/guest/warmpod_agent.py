"""Gives a restored Python process its own variables and random numbers, and runs its hooks.

warmpod signals the main thread while the restored process is still stopped, so the handler runs
before the program's next line. There is a thread only while a hook runs, and nothing is imported
on the program's behalf but `random`, `dis`, and for a check of its answer `json`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import marshal
import mmap
import os
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from warmpod.guest import warmpod_clocks as clocks
    from warmpod.guest import warmpod_ids as ids
    from warmpod.guest import warmpod_ray as ray
    from warmpod.guest.warmpod_engines import Engines
    from warmpod.guest.warmpod_imports import Imports
    from warmpod.guest.warmpod_misses import Misses
    from warmpod.guest.warmpod_names import Names
    from warmpod.guest.warmpod_seeds import Seeds
else:
    import warmpod_clocks as clocks
    import warmpod_ids as ids
    import warmpod_ray as ray
    from warmpod_engines import Engines
    from warmpod_imports import Imports
    from warmpod_misses import Misses
    from warmpod_names import Names
    from warmpod_seeds import Seeds

# A real-time signal that no common runtime claims.
SIGNAL = 61
MARK = "agent.mark"
ORDERS = "agent.orders"
ANSWERS = "agent.sock"
SOURCE = "agent.source"
WAITING = "agent.waiting"
TOKEN = "a token"
MAX_ANSWER = 60_000
_MAX_RESULT = 50_000

# Taken now, before gevent or eventlet can replace it.
_start_thread = _thread.start_new_thread


class Agent:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._is_busy = self._is_signalled = self._is_renewed = False
        orders = self._orders()
        self._given: dict[str, str] = orders["environment"]
        self._last_task = self._last_rehearsal = ""
        imports = Imports()
        self._engines = Engines(orders["has_gpus"], imports, self._tell_of_request)
        self._names, self._seeds = Names(), Seeds(imports)
        self._misses, self._ids = Misses(), ids.Ids()
        if orders["restored"]:
            # Its parent may have no agent, and so have passed the source pod's variables on.
            source = self._source()["environment"]
            for name in source.keys() & self._given.keys():
                if os.environ.get(name) == source[name]:
                    os.environ[name] = self._given[name]
        if "watched" in orders:
            self._misses.watch()
            self._names.watch(orders, imports)
            clocks.watch(imports)
            imports.after[ray.MODULE] = ray.adjust
        # The mapping shows in /proc/PID/maps, survives fork and ends at exec. So does the handler.
        with open(os.path.join(folder, MARK), "rb") as mark:
            self._mark = mmap.mmap(mark.fileno(), 0, prot=mmap.PROT_READ)
        _signal.signal(SIGNAL, self._on_signal)
        sys.meta_path.insert(0, imports)

    def _orders(self, name: str = ORDERS) -> dict[str, Any]:
        with open(os.path.join(self._folder, name), "rb") as file:
            orders: dict[str, Any] = marshal.load(file)
        return orders

    def _source(self) -> dict[str, Any]:
        return self._orders(SOURCE)

    def _on_signal(self, *_: object) -> None:
        """A process can be dumped in here, so a signal that comes meanwhile may be a restore's."""
        self._is_signalled = True
        while self._is_signalled and not self._is_busy:
            self._is_busy, self._is_signalled = True, False
            try:
                self._follow(self._orders())
            except Exception as error:  # noqa: BLE001 - warmpod falls back, with this cause
                self._answer(f"{type(error).__name__}: {error}")
            finally:
                self._is_busy = False

    def _follow(self, orders: dict[str, Any]) -> None:
        """warmpod repeats the signal until it has an answer, so the same orders can come again."""
        if "task" in orders:
            self._begin(*orders["task"])
        elif orders["restored"]:
            self._renew(orders["environment"], orders.get("is_same_program", False))
            self._answer("renewed")
        elif orders.get("rehearsal", self._last_rehearsal) != self._last_rehearsal:
            # A restored process can be captured in its turn.
            self._is_renewed = False
            if not orders.get("is_same_program", False):
                self._seeds.find()
            self._ids.find()
            taken = self._names.taken(self._engines.vouched())
            token = [f"{TOKEN}="] if self._ids.has_generated_token else []
            if self._answer("\n".join(["ready", *taken, *token])):
                self._last_rehearsal = orders["rehearsal"]

    def _answer(self, text: str) -> bool:
        # With many processes, warmpod's queue can be full for a moment.
        return self._send(ANSWERS, text, 1)

    def _tell_of_request(self) -> None:
        self._send(WAITING, "request", 0)

    def _send(self, name: str, text: str, seconds: float) -> bool:
        # The C module, because gevent and eventlet replace the Python one.
        line, sent = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM), 0
        with suppress(OSError):
            line.settimeout(seconds)
            line.connect(os.path.join(self._folder, name))
            sent = line.send(text.encode(errors="replace")[:MAX_ANSWER])
        line.close()
        return sent > 0

    def _renew(self, environment: dict[str, str], is_same_program: bool) -> None:
        if not self._is_renewed:
            self._names.refresh(self._given, environment)
            if not is_same_program:
                self._seeds.renew()
            self._ids.renew(self._given, environment)
            ids.keep_socket_owners(self._source()["socket_owners"])
            clocks.renew()
            self._names.replace_hostname(environment.get("HOSTNAME", ""))
            self._given = environment
            self._is_renewed = True

    def _begin(self, task: str, verb: str, *arguments: str) -> None:
        """Use a thread, because the interrupted program may hold a lock that the work needs."""
        if task == self._last_task:
            return
        self._last_task = task
        engines = self._engines
        quick = {
            "describe": engines.describe,
            "sharing": engines.sharing,
            "misses": self._misses.finish,
        }
        if verb in quick:
            self._answer(f"{task} done {quick[verb]()}")
            return
        asyncio = sys.modules.get("asyncio")
        loop = asyncio._get_running_loop() if asyncio else None

        def carry_out() -> None:
            try:
                work = self._work(verb, arguments, loop)
                state = f"done {work()}" if work else "absent"
                if len(state) > _MAX_RESULT:
                    state = f"failed its answer has more than {_MAX_RESULT:,} characters"
            except BaseException as error:  # noqa: BLE001 - warmpod reports it
                state = f"failed {type(error).__name__}: {error}"
            self._answer(f"{task} {state}")

        self._answer(f"{task} begun")
        _start_thread(carry_out, ())

    def _work(self, verb: str, arguments: tuple[str, ...], loop: Any) -> Callable[[], str] | None:
        """Returns None if the request does not concern this process."""
        if verb not in ("call", "call-for-answer"):
            return self._engines.work(verb, arguments, loop)
        found: Any = sys.modules.get(arguments[0])
        for name in arguments[1].split("."):
            found = None if found is None else getattr(found, name, None)

        def call() -> str:
            result = _finished(found(), loop)
            if verb == "call" or result is None:
                return ""
            return str(__import__("json").dumps(result, default=_for_json))

        return None if found is None else call


def _for_json(value: Any) -> Any:
    """Never `repr`, which rounds the numbers of a tensor and leaves most of them out."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (bytes, bytearray)):
        return value.hex()
    raise TypeError(f"it returned a {type(value).__name__}; return JSON's types, bytes or an array")


def _finished(result: Any, loop: Any) -> Any:
    """A coroutine belongs on the main thread's event loop, if that thread runs one."""
    if type(result).__name__ != "coroutine":
        return result
    asyncio = __import__("asyncio")
    return asyncio.run_coroutine_threadsafe(result, loop).result() if loop else asyncio.run(result)


def start(folder: str) -> None:
    # The signal module keeps the handler, and with it the agent, alive.
    Agent(folder)
