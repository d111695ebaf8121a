"""Runs a step just before or just after the program imports a module."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Only these kinds of loader belong to one module alone.
_OWN_LOADERS = ("SourceFileLoader", "ExtensionFileLoader")


class Imports:
    """A sys.meta_path hook that finds no module itself."""

    def __init__(self) -> None:
        # By the module's name. A step gets the module.
        self.before: dict[str, Callable[[Any], object]] = {}
        self.after: dict[str, Callable[[Any], object]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.before and name not in self.after:
            return None
        spec = None if name in self._finding else self._find_elsewhere(name, path, target)
        if spec is None or type(spec.loader).__name__ not in _OWN_LOADERS:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        # Not now: libraries also look for modules that they never import.
        def exec_module(module: Any) -> None:
            if name in self.before:
                self.before[name](module)
            execute(module)
            if name in self.after:
                self.after[name](module)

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
