"""Tells a seed that came from the system's entropy from one that the program chose.

A seed is drawn if it has the bits of something that the kernel gave, or if the statements that lead
to it use a source of entropy. The first follows it between functions, and the second through sums
and hashes.
"""

from __future__ import annotations

import os
import random
import sys
import time
from collections import deque
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

    from warmpod.guest import warmpod_program as program
else:
    import warmpod_program as program

_SOURCES = {
    *("urandom", "getrandom", "/dev/urandom", "/dev/random", "SystemRandom", "secrets", "uuid4"),
    *("randbits", "randbelow", "token_bytes", "token_hex", "token_urlsafe", "time_ns"),
}
# These are sources only on a generator whose own seed was drawn.
_DRAWS = {
    *("random", "randint", "randrange", "getrandbits", "randbytes", "integers", "bytes"),
    *("generate_state", "initial_seed"),
}
_MODULI = (2**31, 2**31 - 1, 2**32 - 1, 2**63 - 1, 10**6, 10**9)
_LOW = 2**32
_CUTS = (2**32, 2**32 - 1, 2**31, 2**31 - 1)
# People choose small numbers. Below the first, a seed is never taken for drawn. Below the second,
# only the seeding statement itself is believed.
_TINY, _SMALL = 256, 10_000
_FRAMES = 5
_HAS_VARARGS = 0x4
_MAX_KEPT = 100_000


class Entropy:
    def __init__(self, is_unseeded: Callable[[Any], bool]) -> None:
        self._is_unseeded = is_unseeded
        self._recent: deque[bytes] = deque(maxlen=1024)
        # The low bits of the numbers that programs usually make of such bytes.
        self._forms: set[int] = set()
        self._verdicts: dict[object, bool] = {}
        for module, name in ((os, "urandom"), (os, "getrandom"), (random, "_urandom")):
            program.observe(module, name, lambda _, data, *__: self._note(data))

    def _note(self, data: bytes) -> None:
        if len(data) <= 4096:
            self._recent.append(data)

    def is_drawn(self, frame: FrameType | None, seed: Any) -> bool:
        """`frame` is the one that gave the seed to a generator."""
        seed = seed.tolist() if hasattr(seed, "tolist") else seed
        if isinstance(seed, (list, tuple)):
            return any(self.is_drawn(frame, part) for part in seed[:4])
        number = _number(seed)
        if seed is None or abs(number) < _TINY:
            return seed is None
        frames = _callers(frame)
        if any(seed in caller.f_code.co_consts for caller in frames):
            return False
        if self._is_from_kernel(number) or _is_now(seed):
            return True
        is_small = abs(number) < _SMALL
        key = (is_small, *((id(caller.f_code), caller.f_lasti) for caller in frames))
        if key not in self._verdicts:
            self._verdicts[key] = self._uses_source(frames, is_small)
        # The source may be in a branch that was passed over, because a seed was configured.
        given = (word.rpartition("=")[2] for word in (*sys.argv, *os.environ.values()))
        if not self._verdicts[key] or str(seed) in given:
            return False
        return not any(self._is_configured(caller, seed) for caller in frames)

    def _is_configured(self, frame: FrameType, seed: Any) -> bool:
        """As in `config.get("seed", draw())` or `config.seed or draw()`, if config has the seed."""
        before: list[Any] = []
        statements = program.statements(frame.f_code, frame.f_lasti)
        for statement in statements:
            words = [word for word in statement.words if isinstance(word, str)]
            # A statement that has ended may itself have put a drawn seed into the config.
            stored = [] if statement is statements[-1] else statement.stored
            has_set_it = any(name is None or name.startswith(".") for name in stored)
            is_fallback = not has_set_it and any(self._sources(frame, words))
            if is_fallback and seed in _looked_up(frame, before + words):
                return True
            before = words
        return False

    def _is_from_kernel(self, number: int) -> bool:
        if len(self._forms) > _MAX_KEPT:
            self._forms.clear()
        while self._recent:
            data = self._recent.popleft()
            for whole in (int.from_bytes(data, "big"), int.from_bytes(data, "little")):
                forms = [whole >> bits for bits in range(8)] + [whole % m for m in _MODULI]
                self._forms.update(form % _LOW for form in forms)
        return number % _LOW in self._forms

    def _uses_source(self, frames: list[FrameType], last_only: bool) -> bool:
        if not frames:
            return False
        code = frames[0].f_code
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & _HAS_VARARGS)
        # For each variable: whether it comes from a source, or from the caller.
        origins = {name: {"caller"} for name in code.co_varnames[:count]}
        for statement in program.statements(code, frames[0].f_lasti)[-1 if last_only else 0 :]:
            words = [word for word in statement.words if isinstance(word, str)]
            found = {origin for word in words for origin in origins.get(word, ())}
            found |= {"source"} if any(self._sources(frames[0], words)) else set()
            origins.update(dict.fromkeys(statement.stored, found))
        return "source" in found or ("caller" in found and self._uses_source(frames[1:], last_only))

    def _sources(self, frame: FrameType, words: list[str]) -> Iterator[bool]:
        path: list[str] = []
        for word in words:
            path = [*path, word[1:]] if word.startswith(".") else [word]
            helper = frame.f_globals.get(word)
            inside = helper.__code__.co_names if type(helper) is type(_number) else ()
            yield path[-1] in _SOURCES or not _SOURCES.isdisjoint(inside)
            if path[-1] in _DRAWS and len(path) > 1:
                with suppress(Exception):
                    owner = {**frame.f_globals, **frame.f_locals}[path[0]]
                    for name in path[1:-1]:
                        owner = getattr(owner, name)
                    yield self._is_unseeded(getattr(getattr(owner, path[-1]), "__self__", None))


def _looked_up(frame: FrameType, words: list[str]) -> Iterator[Any]:
    """The numbers and texts that `a.b`, `a["b"]`, `a.get("b")` and `getattr(a, "b")` give."""
    variables = {**frame.f_globals, **frame.f_locals}
    value = None
    for word in words:
        if word != ".get":
            fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            value = fields.get(word.lstrip("."), variables.get(word))
            if isinstance(value, (int, str)) and word.lstrip(".") in fields:
                yield value


def _callers(frame: FrameType | None) -> list[FrameType]:
    found: list[FrameType] = []
    while frame and len(found) < _FRAMES:
        if not program.is_standard(frame.f_code.co_filename):
            found.append(frame)
        # What imported a module has no part in its seeds.
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return found


def _is_now(seed: Any) -> bool:
    """The clock counts as entropy, because it too differs between cold starts."""
    is_number = isinstance(seed, (int, float)) and abs(seed) < 2**64
    # NumPy takes 32 bits, so programs cut the milliseconds down.
    if is_number and any((time.time() * 1e3 - seed) % cut < 5000 for cut in _CUTS):
        return True
    return is_number and any(abs(seed / unit - time.time()) < 60 for unit in (1, 1e3, 1e6, 1e9))


def _number(seed: Any) -> int:
    if isinstance(seed, str):
        with suppress(ValueError):
            return int(seed, 16)
        seed = seed.encode(errors="replace")
    if isinstance(seed, (bytes, bytearray)):
        return int.from_bytes(seed, "big")
    return seed if isinstance(seed, int) else hash(seed)
