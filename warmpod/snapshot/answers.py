"""The source pod's two answers to one question, and how a later answer is compared with them.

An answer is JSON, or else lines, each of which may be JSON. A field counts only if it was the same
in both of the source pod's answers. That leaves out ids and times, whatever they are called.
"""

import json
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import msgspec

from warmpod.api.errors import first_few, printable

MAX_BYTES = 1 << 20
# An answer that is nested more deeply is compared as text.
_MAX_DEPTH = 64
_MAX_NAMED, _MAX_SHOWN = 4, 40
_EVENT_PREFIX = "data:"
_EMPTY: tuple[object, ...] = ({}, [], None, "")
# These can be equal in two answers, and differ in the next.
_DATE_OR_TIME = re.compile(r"\b\d{4}-\d\d-\d\d|(?<![\d:])\d\d:\d\d(?![\d:])")

JsonPath = tuple[str | int, ...]


class Answers(msgspec.Struct, frozen=True):
    first: str
    second: str
    # The engine whose adapter asked. Empty if warmpod.io/verify did.
    engine: str = ""
    # The processes in which it asked, by container pid.
    pids: tuple[int, ...] = ()
    # The source pod's names and addresses that the answers hold, by what they are.
    identity: dict[str, str] = {}

    @property
    def question(self) -> str:
        return f"the test prompt for {self.engine}" if self.engine else "warmpod.io/verify"


class Coverage(NamedTuple):
    compared: int
    # The names of the first few fields that are not compared.
    left_out: str


class _Absent(Enum):
    ABSENT = "absent"


class _Field(NamedTuple):
    path: JsonPath
    first: Any
    second: Any
    later: Any

    @property
    def is_steady(self) -> bool:
        return _is_equal(self.first, self.second)


def coverage(answers: Answers) -> Coverage:
    compared, left_out = 0, []
    for field in _compare(answers, answers.second):
        if field.is_steady:
            compared += 1
        else:
            left_out.append(field.path)
    return Coverage(compared, _listed([_name(p) for p in left_out[:_MAX_NAMED]], len(left_out)))


def difference(answers: Answers, later: str, identity: Mapping[str, str]) -> str:
    """Empty if the later answer is the same. `identity` is that of the pod that gave it."""
    renamed = {old: identity[name] for name, old in answers.identity.items() if name in identity}
    wrong = [
        field
        for field in _compare(answers, later)
        if field.is_steady
        and not _is_equal(field.second, field.later)
        and not _is_same_text(field.second, field.later, renamed)
    ]
    return _listed([_described(field) for field in wrong[:_MAX_NAMED]], len(wrong))


def _compare(answers: Answers, later: str) -> Iterator[_Field]:
    whole = _Field((), _parsed(answers.first), _parsed(answers.second), _parsed(later))
    is_empty = whole.first in _EMPTY and whole.second in _EMPTY
    return iter(()) if is_empty else _fields(whole)


def _fields(parent: _Field) -> Iterator[_Field]:
    first, second, later = (_children(v) for v in (parent.first, parent.second, parent.later))
    has_same_keys = first.keys() == second.keys()
    # The items of two lists with different lengths do not correspond.
    if not (first and second) or (isinstance(parent.first, list) and not has_same_keys):
        yield parent
        return
    # If the source pod's keys were steady, and so are no ids, a new one is a difference.
    for key in first | (later if has_same_keys else second):
        values = (side.get(key, _Absent.ABSENT) for side in (first, second, later))
        yield from _fields(_Field((*parent.path, key), *values))


def _children(value: Any) -> dict[Any, Any]:
    """A list of numbers is one field. With noise, some of them would be equal only by chance."""
    if isinstance(value, list) and not _is_vector(value):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _is_vector(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(item, int | float) for item in value)


def _parsed(text: str) -> Any:
    whole = _json(text)
    if whole is not _Absent.ABSENT:
        return whole
    lines = {}
    for number, line in enumerate(text.splitlines(), start=1):
        if line.strip():
            # A streamed answer has JSON on each line, as server-sent events or without a prefix.
            value = _json(line.removeprefix(_EVENT_PREFIX))
            lines[f"line {number}"] = line if value is _Absent.ABSENT else value
    return lines


def _json(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return _Absent.ABSENT
    level = [value]
    for _ in range(_MAX_DEPTH):
        level = [child for item in level for child in _children(item).values()]
        if not level:
            return value
    return _Absent.ABSENT


def _is_equal(one: Any, other: Any) -> bool:
    """By their text, because NaN does not equal itself, and True equals 1."""
    return repr(one) == repr(other)


def _is_same_text(old: Any, new: Any, renamed: Mapping[str, str]) -> bool:
    """Apart from dates, times of day, and the name of the pod that answers."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if renamed:
        names = "|".join(map(re.escape, sorted(renamed, key=len, reverse=True)))
        old = re.sub(rf"(?<![a-zA-Z0-9])({names})(?![a-zA-Z0-9])", lambda m: renamed[m[0]], old)
    return _DATE_OR_TIME.split(old) == _DATE_OR_TIME.split(new)


def _described(field: _Field) -> str:
    path, expected, found = field.path, field.second, field.later
    if _is_vector(expected) and _is_vector(found) and len(expected) == len(found):
        index = next(i for i, number in enumerate(found) if not _is_equal(number, expected[i]))
        path, expected, found = (*path, index), expected[index], found[index]
    if isinstance(expected, str) and isinstance(found, str):
        expected, found = _from_difference(expected, found)
    return f"{_name(path)} is {_shown(found)} and was {_shown(expected)}"


def _from_difference(one: str, other: str) -> tuple[str, str]:
    """Two long texts that begin alike would look the same in an event."""
    unequal = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    start = next(unequal, min(len(one), len(other))) - _MAX_SHOWN // 2
    return (f"...{one[start:]}", f"...{other[start:]}") if start > 0 else (one, other)


def _shown(value: Any) -> str:
    if value is _Absent.ABSENT:
        return "absent"
    return printable(json.dumps(value, ensure_ascii=False), _MAX_SHOWN)


def _name(path: JsonPath) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:_MAX_SHOWN]}" for part in path)
    return printable("".join(parts).removeprefix("."), 2 * _MAX_SHOWN) or "the answer"


def _listed(first: list[str], count: int) -> str:
    return first_few([*first, *[""] * (count - len(first))], _MAX_NAMED)
