"""Notes the names that the program looks for in vain, which the kernel does not report."""

from __future__ import annotations

import builtins
import functools
import io
import os
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# In place of the names, if they do not fit in one answer.
TOO_MANY = "/"
_MAX_BYTES = 50_000
_CALLS = ("stat", "lstat", "access", "open", "readlink", "listdir", "scandir", "chdir", "statvfs")
# The names that these make were missing, too.
_MAKERS = {"mkdir": (0, "path"), "symlink": (1, "dst")}
_ABILITIES = (
    "supports_dir_fd",
    "supports_fd",
    "supports_follow_symlinks",
    "supports_effective_ids",
)


class Watched:
    """Stands in for a function. Like a built-in one, it does not bind, and pickles by its name."""

    def __init__(self, real: Any, misses: Misses) -> None:
        functools.update_wrapper(self, real)
        self.__module__ = "builtins" if real is io.open else "os"
        self._real, self._misses = real, misses
        self._made = _MAKERS.get(real.__name__)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        try:
            result = self._real(*arguments, **named)
        except (FileNotFoundError, NotADirectoryError) as error:
            self._misses.note(error.filename)
            raise
        if self._made is not None:
            place, keyword = self._made
            self._misses.note(named[keyword] if keyword in named else arguments[place])
        elif result is False:
            self._misses.note(arguments[0] if arguments else named["path"])
        return result

    def __reduce__(self) -> str:
        return str(self._real.__name__)


class Misses:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._size = 0
        self._replaced: list[tuple[Any, str, Watched]] = []

    def watch(self) -> None:
        for name in (*_CALLS, *_MAKERS):
            real = getattr(os, name)
            watched = Watched(real, self)
            self._replaced.append((os, name, watched))
            for functions in (getattr(os, ability) for ability in _ABILITIES):
                functions.update([watched] if real in functions else [])
        opener = Watched(io.open, self)
        self._replaced += [(builtins, "open", opener), (io, "open", opener)]
        for module, name, watched in self._replaced:
            setattr(module, name, watched)

    def note(self, path: Any) -> None:
        """Any part of the path may be the missing one."""
        if self._size <= _MAX_BYTES:
            with suppress(Exception):
                new = set(os.fsdecode(path).split("/")) - self._names - {"", ".", ".."}
                self._size += sum(len(os.fsencode(name)) + 1 for name in new)
                self._names |= new

    def finish(self) -> str:
        """Ends the watch. Returns the names, with slashes between them."""
        is_lost = not self._replaced or self._size > _MAX_BYTES
        for module, name, watched in self._replaced:
            if getattr(module, name) is watched:
                setattr(module, name, watched._real)
        names = "/".join(self._names)
        # Only text gets through to warmpod.
        return TOO_MANY if is_lost or not names.isprintable() else names
