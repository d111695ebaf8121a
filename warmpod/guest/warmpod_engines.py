"""Gives an engine its adapter when it is imported, and passes warmpod's requests to it."""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from warmpod.guest.warmpod_adapters import Adapter, Declined, quietly
    from warmpod.guest.warmpod_imports import Imports
    from warmpod.guest.warmpod_nvml import Nvml
    from warmpod.guest.warmpod_program import instances
    from warmpod.guest.warmpod_sglang import Sglang
    from warmpod.guest.warmpod_sharing import WATCHED, Exports
    from warmpod.guest.warmpod_vllm import Vllm
else:
    from warmpod_adapters import Declined, quietly
    from warmpod_nvml import Nvml
    from warmpod_program import instances
    from warmpod_sglang import Sglang
    from warmpod_sharing import WATCHED, Exports
    from warmpod_vllm import Vllm

ADAPTERS: dict[str, type[Adapter]] = {"vllm": Vllm, "sglang": Sglang}
# After these the engine is as it was: it rejected the request, or lacks a call that we used.
_REFUSALS = {"VLLMClientError", "ValueError", "TypeError", "AttributeError", "ImportError"}
_USUAL_START = "start the engine with its own command"


class Engines:
    def __init__(self, has_gpus: bool, imports: Imports, on_wait: Callable[[], None]) -> None:
        """`on_wait` is called when a request has to wait for a sleep to end."""
        self._has_gpus, self._imports, self._on_wait = has_gpus, imports, on_wait
        self._adapter: Adapter | None = None
        self._found = ""
        self._is_newer = False
        self._servers: list[Any] = []
        # Each with the event loop that its calls run on.
        self._released: list[tuple[Any, Any]] = []
        self._nvml = Nvml()
        self._exports = Exports()
        self._adjustments: dict[str, Callable[[Any], None]] = {}
        self._adjusted: set[str] = set()
        self._came_late = False
        imports.before.update(dict.fromkeys(ADAPTERS, lambda m: quietly(self._recognise, m)))

    def _recognise(self, package: Any) -> None:
        if self._found:
            return
        kind, version = ADAPTERS[package.__name__], _version(os.path.dirname(package.__file__))
        self._found = f"{kind.name} {version or 'of an unknown version'}"
        numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
        if numbers < kind.oldest:
            return
        self._is_newer = numbers > kind.newest
        self._adapter = kind(self._has_gpus)
        self._adapter.set_variables()
        self._adjustments = self._adapter.adjustments()
        if self._has_gpus:
            self._adjustments.update(dict.fromkeys(WATCHED, self._exports.watch))
            for name in WATCHED.keys() & sys.modules.keys():
                self._adjust(name, sys.modules[name])
            self._came_late = _has_peers()
        for name in self._adjustments:
            self._imports.after[name] = functools.partial(self._adjust, name)

    def _adjust(self, name: str, module: Any) -> None:
        if quietly(self._adjustments[name], module):
            self._adjusted.add(name)

    def vouched(self) -> str:
        """The engine's package, if it gives the pod's name and address to nobody outside."""
        adapter = self._adapter
        if adapter is None or (adapter.settings and adapter.has_peers_outside(adapter.settings)):
            return ""
        return adapter.server_module.partition(".")[0]

    def describe(self) -> str:
        """Lines: the engine, whether it has an adapter, and each setting that was added."""
        if self._adapter:
            state = "newer" if self._is_newer else "adapted"
            return "\n".join([self._found, state, *self._adapter.changes])
        return self._found

    def sharing(self) -> str:
        """Empty if no adapted engine runs here. Otherwise "safe", or "unsafe CAUSE; FIX"."""
        adapter = self._adapter
        if adapter is None:
            return ""
        try:
            problem = next(self._problems(adapter), "") if self._has_gpus else ""
            is_known = self._is_fully_known(adapter)
        except Exception as error:  # noqa: BLE001 - any doubt rules the capture out
            cause = f"warmpod could not read the engine's settings ({type(error).__name__})"
            problem = f"{cause}; use a release of {adapter.name} that warmpod was checked against"
        if problem:
            return f"unsafe {problem}"
        return "safe" if is_known else ""

    def _is_fully_known(self, adapter: Adapter) -> bool:
        """A newer release may export memory in a new way, and the driver would hang on it."""
        if adapter.settings is None:
            return False
        return not (self._is_newer and adapter.recipe.has_several_workers(adapter.settings))

    def _problems(self, adapter: Adapter) -> Iterator[str]:
        settings = adapter.settings
        if settings is None and _has_peers():
            yield f"warmpod did not see the settings of a {adapter.name} worker; {_USUAL_START}"
        if settings and adapter.recipe.has_several_workers(settings):
            yield from adapter.recipe.problems(settings)
            if self._came_late:
                yield f"torch.distributed was set up before {adapter.name}; {_USUAL_START}"
            for name in self._adjustments:
                if name in sys.modules and name not in self._adjusted:
                    yield f"warmpod could not adjust {name}; use the engine's own image and command"
        if self._exports.problem:
            yield self._exports.problem

    def work(self, verb: str, arguments: tuple[str, ...], main: Any) -> Callable[[], str] | None:
        """None if the task does not concern this process. `main` is the main thread's loop."""
        adapter = self._adapter
        if adapter is None:
            return None
        if verb == "close-nvml":
            return self._nvml.close
        if verb == "bring-back":
            is_owed = self._released or self._nvml.closed
            return functools.partial(self._bring_back, adapter) if is_owed else None
        # Only the source pod walks the heap for them.
        self._servers = self._servers or _servers(adapter)
        if not self._servers:
            return None
        loops = [adapter.own_loop(server) or main for server in self._servers]
        # On a loop of ours, the server would start tasks that end with that loop.
        serving = [pair for pair in zip(self._servers, loops) if pair[1] and pair[1].is_running()]
        if verb == "hold":
            return functools.partial(self._hold, adapter, serving)
        if verb == "let-in":
            return functools.partial(_let_in, adapter, serving)
        if verb == "release":
            return functools.partial(self._release, adapter, serving)
        return functools.partial(_answer, adapter, serving, "has-served" in arguments)

    def _hold(self, adapter: Adapter, serving: list[tuple[Any, Any]]) -> str:
        ended = [
            _run(adapter.hold_requests(server, self._on_wait), loop) for server, loop in serving
        ]
        return "held" if all(ended) else "busy"

    def _release(self, adapter: Adapter, serving: list[tuple[Any, Any]]) -> str:
        for server, loop in serving:
            if adapter.has_calls(server) and _run(adapter.can_release(server), loop):
                # Noted first: a release that fails half-way must be taken back too.
                self._released.append((server, loop))
                _run(adapter.release(server), loop)
        return "released" if self._released else ""

    def _bring_back(self, adapter: Adapter) -> str:
        self._nvml.reopen()
        while self._released:
            server, loop = self._released[-1]
            _run(adapter.bring_back(server), loop)
            self._released.pop()
        return ""


def _servers(adapter: Adapter) -> list[Any]:
    kind = getattr(sys.modules.get(adapter.server_module), adapter.server_class, None)
    return [server for server in instances(kind) if type(server) is kind] if kind else []


def _let_in(adapter: Adapter, serving: list[tuple[Any, Any]]) -> str:
    for server, loop in serving:
        if id(server) in adapter.entrances:
            _run(adapter.entrances[id(server)].open(), loop)
    return ""


def _answer(adapter: Adapter, serving: list[tuple[Any, Any]], has_served: bool) -> str:
    """A line of JSON for each result, or "declined WHY"."""
    if not serving:
        return "declined its server has no running event loop"
    results = []
    try:
        for server, loop in serving:
            results += _run(adapter.answer(server, has_served), loop)
    except Declined as why:
        return f"declined {why}"
    except Exception as error:
        if _REFUSALS.isdisjoint(kind.__name__ for kind in type(error).__mro__):
            raise
        return f"declined it refused the request ({type(error).__name__}: {error})"
    return "\n".join(map(__import__("json").dumps, results))


def _run(call: Any, loop: Any) -> Any:
    return sys.modules["asyncio"].run_coroutine_threadsafe(call, loop).result()


def _version(folder: str) -> str:
    """Read it from the source, because variables must be set before any of the engine runs."""
    for name in ("_version.py", "version.py"):
        if os.path.exists(os.path.join(folder, name)):
            with open(os.path.join(folder, name), encoding="utf-8") as lines:
                for line in lines:
                    value = line.rpartition("=")[2].strip()
                    if line.startswith("__version__ =") and value[:1] in "'\"":
                        return value.strip("'\"")
    return ""


def _has_peers() -> bool:
    distributed: Any = sys.modules.get("torch.distributed")
    is_set_up = hasattr(distributed, "is_initialized") and distributed.is_initialized()
    return bool(is_set_up and distributed.get_world_size() > 1)
