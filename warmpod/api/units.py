"""Sizes and durations, as people write and read them."""

import re

_QUANTITY = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([a-z%]*)\s*")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def split_quantity(text: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(text.lower())
    if not match:
        raise ValueError(text)
    return float(match[1]), match[2]


def parse_duration(text: str) -> float:
    number, unit = split_quantity(text)
    # Elsewhere M means months.
    if unit not in _SECONDS or text.rstrip().endswith("M"):
        raise ValueError(text)
    return number * _SECONDS[unit]


def parse_size(text: str) -> int:
    number, unit = split_quantity(text)
    if unit not in _BYTES:
        raise ValueError(text)
    return int(number * _BYTES[unit])


def format_size(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"


def format_duration(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
