"""Gives an engine its adapter when it is imported, and passes warmpod's requests to it."""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from warmpod.guest.warmpod_adapters import ADAPTERS, Adapter, quietly
    from warmpod.guest.warmpod_imports import Imports
    from warmpod.guest.warmpod_program import instances
    from warmpod.guest.warmpod_sharing import WATCHED, Exports
else:
    from warmpod_adapters import ADAPTERS, quietly
    from warmpod_program import instances
    from warmpod_sharing import WATCHED, Exports

_USUAL_START = "start the engine with its own command"


class Engines:
    def __init__(self, has_gpus: bool, imports: Imports) -> None:
        self._has_gpus, self._imports = has_gpus, imports
        self._adapter: Adapter | None = None
        self._found = ""
        self._released: list[Any] = []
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
        if not kind.oldest <= numbers <= kind.newest:
            return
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
            return "\n".join([self._found, "adapted", *self._adapter.changes])
        return self._found

    def sharing(self) -> str:
        """Empty if no adapted engine runs here. Otherwise "safe", or "unsafe CAUSE; FIX"."""
        adapter = self._adapter
        if adapter is None:
            return ""
        try:
            problem = next(self._problems(adapter), "") if self._has_gpus else ""
        except Exception as error:  # noqa: BLE001 - any doubt rules the capture out
            cause = f"warmpod could not read the engine's settings ({type(error).__name__})"
            problem = f"{cause}; use a release of {adapter.name} that warmpod was checked against"
        if problem:
            return f"unsafe {problem}"
        return "safe" if adapter.settings else ""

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

    def servers(self) -> list[Any]:
        adapter = self._adapter
        module = sys.modules.get(adapter.server_module) if adapter else None
        if adapter is None or module is None:
            return []
        kind = getattr(module, adapter.server_class)
        return [server for server in instances(kind) if type(server) is kind]

    async def release(self, servers: list[Any]) -> str:
        for server in servers:
            if self._adapter and await self._adapter.can_release(server):
                # Noted first: a release that fails half-way must be taken back too.
                self._released.append(server)
                await self._adapter.release(server)
        return "released" if self._released else ""

    @property
    def is_released(self) -> bool:
        return bool(self._released)

    async def bring_back(self) -> None:
        while self._adapter and self._released:
            await self._adapter.bring_back(self._released[-1])
            self._released.pop()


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
