"""Gives an engine its adapter when it is imported, and passes warmpod's requests to it."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from warmpod.guest.warmpod_adapters import ADAPTERS, Adapter, quietly
    from warmpod.guest.warmpod_sharing import WATCHED, Exports
else:
    from warmpod_adapters import ADAPTERS, quietly
    from warmpod_sharing import WATCHED, Exports

# Only these kinds of loader belong to one module alone.
_OWN_LOADERS = ("SourceFileLoader", "ExtensionFileLoader")
_USUAL_START = "start the engine with its own command"


class Engines:
    """A sys.meta_path hook that finds no module itself, and only acts around known imports."""

    def __init__(self, has_gpus: bool, instances: Callable[[type], list[Any]]) -> None:
        self._has_gpus, self._instances = has_gpus, instances
        self._adapter: Adapter | None = None
        self._found = ""
        self._finding: set[str] = set()
        self._released: list[Any] = []
        self._exports = Exports()
        self._adjustments: dict[str, Callable[[Any], None]] = {}
        self._adjusted: set[str] = set()
        self._came_late = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        is_first_engine = name in ADAPTERS and not self._found
        if not is_first_engine and name not in self._adjustments:
            return None
        spec = None if name in self._finding else self._find_elsewhere(name, path, target)
        if spec is None or type(spec.loader).__name__ not in _OWN_LOADERS:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        # Not now: libraries also look for an engine that they never import.
        def exec_module(module: Any) -> None:
            if is_first_engine:
                quietly(self._recognise, name, os.path.dirname(module.__file__))
            execute(module)
            if not is_first_engine:
                self._adjust(name, module)

        loader.exec_module = exec_module
        return spec

    def _find_elsewhere(self, name: str, path: Any, target: Any) -> Any:
        # Another finder of this kind will ask this one in turn.
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            return next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)

    def _recognise(self, package: str, folder: str) -> None:
        kind, version = ADAPTERS[package], _version(folder)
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

    def _adjust(self, name: str, module: Any) -> None:
        if quietly(self._adjustments[name], module):
            self._adjusted.add(name)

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
        return [server for server in self._instances(kind) if type(server) is kind]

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
