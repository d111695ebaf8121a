"""Looks at the running program: its calls, its statements and its objects."""

from __future__ import annotations

import functools
import gc
import os
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

_STANDARD = (os.path.dirname(os.__file__) + "/", os.path.dirname(__file__) + "/", "<frozen ")
_ENDS_STATEMENT = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_")
_DEPTH, _WIDTH = 5, 20_000
_LONGEST_TEXT = 1 << 16
_BULK = (list, tuple, dict, set)


class Observed:
    """Stands in for a function. Like a built-in one, it does not bind, and pickles by its name."""

    def __init__(self, module: Any, name: str, observer: Callable[..., Any]) -> None:
        real = getattr(module, name)
        functools.update_wrapper(self, real)
        self.__module__, self._name, self._real, self._observer = (
            module.__name__,
            name,
            real,
            observer,
        )

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        result = self._real(*arguments, **named)
        with suppress(Exception):
            self._observer(sys._getframe(1), result, *arguments, *named.values())
        return result

    def __reduce__(self) -> str:
        return self._name


def observe(module: Any, name: str, observer: Callable[..., Any]) -> None:
    """After each call, `observer` gets the caller's frame, the result and the arguments."""
    if hasattr(module, name):
        setattr(module, name, Observed(module, name, observer))


def is_installed(file: str) -> bool:
    return "-packages/" in file


def is_standard(file: str) -> bool:
    """Whether it is part of the standard library, or of the agent."""
    return file.startswith(_STANDARD) and not is_installed(file)


class Statement:
    def __init__(self) -> None:
        # The names, ".attributes" and constants that it uses, in order, and those that it sets.
        self.words: list[Any] = []
        self.stored: list[str] = []
        self.offsets: list[int] = []


@functools.lru_cache(maxsize=256)
def statements(code: CodeType, until: int) -> list[Statement]:
    """Ends with the one that holds that offset. A branch ends a statement too."""
    found, is_over = [Statement()], False
    for step in __import__("dis").get_instructions(code):
        is_store = step.opname.startswith("STORE_")
        if (is_over or step.is_jump_target) and not is_store:
            if step.offset > until:
                break
            found.append(Statement())
        last, is_over = found[-1], step.opname.startswith(_ENDS_STATEMENT)
        # Newer Pythons join two loads, or a store and a load, in one instruction.
        is_pair = step.opname.count("_FAST") == 2
        values = list(step.argval) if is_pair else [step.argval]
        if step.opname.endswith(("_ATTR", "_METHOD")):
            values = [f".{step.argval}"]
        if is_store:
            last.stored.append(values[0])
        elif step.opname.startswith("LOAD_"):
            last.words += values
            last.offsets += [step.offset] * len(values)
    return found


def around(code: CodeType, offset: int) -> tuple[list[Any], list[Any]]:
    """The words of the statement at that offset: those before it, and those after."""
    last = statements(code, offset)[-1]
    count = sum(at < offset for at in last.offsets)
    return last.words[:count], last.words[count:]


def instances(kind: type | tuple[type, ...]) -> list[Any]:
    # gc.freeze() hides objects from the walk, and servers often call it.
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    found = [item for item in gc.get_objects() if issubclass(type(item), kind)]
    if was_frozen:
        gc.freeze()
    return found


def holders(text: str) -> list[tuple[Any, Any]]:
    """Each string on the heap that contains the text, with the object that refers to it."""
    # No closure here may use `text`, or its cell would be one of the holders.
    found: list[tuple[Any, Any]] = []
    pending, seen = instances(object), set()
    wanted: dict[type, Any] = {str: text, bytes: text.encode()}
    # The collector does not track a dict or tuple that holds only strings and numbers.
    for item in pending:
        # Nor does it visit keys that are strings. They are given without their holder.
        for key in list(item) if type(item) is dict else ():
            if type(key) is str and text in key:
                found.append((None, key))
        for part in gc.get_referents(item):
            if type(part) in wanted and len(part) < _LONGEST_TEXT and wanted[type(part)] in part:
                found.append((item, part))
            elif type(part) in (dict, tuple) and not gc.is_tracked(part) and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)
    return found


def held(kind: type) -> list[Any]:
    """Objects that `instances` cannot see, if the program's own modules lead to them."""
    spaces = [getattr(module, "__dict__", {}) for module in _modules()]
    seen = {id(space) for space in spaces}
    level = [space for space in spaces if _is_programs(space)]
    found = []
    for _ in range(_DEPTH):
        new = {id(item): item for item in gc.get_referents(*level)[:_WIDTH] if id(item) not in seen}
        seen.update(new)
        found += [item for item in new.values() if issubclass(type(item), kind)]
        level = [item for item in new.values() if type(item) not in _BULK or len(item) < _WIDTH]
    return found


def _modules() -> list[Any]:
    # Any other kind may load itself when it is looked at.
    return [module for module in list(sys.modules.values()) if type(module) is type(sys)]


def _is_programs(space: dict[str, Any]) -> bool:
    file = space.get("__file__")
    if space.get("__name__") == "__main__" or not isinstance(file, str):
        return space.get("__name__") == "__main__"
    return not (is_installed(file) or is_standard(file))
