"""Read the config file. A wrong one is refused with the file, the key and what is allowed."""

import codecs
import ipaddress
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, get_args

import msgspec

from warmpod.api import address, toml, units
from warmpod.api.errors import WarmpodError, printable, quoted
from warmpod.api.settings import Floor, Rule, Settings
from warmpod.api.spelling import nearest

DEFAULT_PATH = "/etc/warmpod/config.toml"
MAX_BYTES = 64 << 10
_LONG_TIMEOUTS = (
    "capture.dump_timeout",
    "capture.ready_timeout",
    "gpu.timeout",
    "restore.timeout",
    "resume.wait",
    "sleep.wake_timeout",
)
_LIFETIMES = ("store.expire_after", "resume.keep")
_BARE_SHARE = re.compile(r"(?m)^([ \t]*(?:\w+\.)?(?:min_free|max_loan)[ \t]*=[ \t]*)([0-9.]+ ?%)")


def _keys(section: Any, prefix: str = "") -> Iterator[tuple[str, tuple[Any, Rule]]]:
    for field in msgspec.structs.fields(section):
        if type_and_rule := get_args(field.type):
            yield prefix + field.name, type_and_rule
        else:
            yield from _keys(field.type, f"{field.name}.")


# The type and the rule of each config key, by its dotted name.
KEYS = dict(_keys(Settings))
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _path(text: str) -> str:
    _require(text.startswith("/") and text.isprintable())
    return os.path.normpath(text)


def _folder(text: str) -> str:
    # CRIU's config file cannot quote these.
    _require(not set(text) & set(' "#\\') and text.strip("/"))
    return _path(text)


def _floor(text: str) -> Floor:
    number, unit = units.split_quantity(text)
    if unit != "%":
        return Floor(size=units.parse_size(text))
    _require(number < 100)
    return Floor(share=number / 100)


def _runtimes(programs: tuple[str, ...]) -> tuple[str, ...]:
    names = {os.path.basename(program) for program in programs}
    _require(0 < len(names) == len(programs) and not names & {"", ".", ".."})
    _require(all(p.isprintable() and (p.startswith("/") or "/" not in p) for p in programs))
    return programs


def _url(text: str) -> str:
    _require(re.fullmatch(r"https?://[!-~]+", url := text.strip().rstrip("/")))
    return url


def _host_and_port(text: str) -> str:
    host, _, port = text.strip().rpartition(":")
    if not host and not port:
        return ""
    _require(0 < int(port) < 65536)
    host = "127.0.0.1" if host == "localhost" else host or "0.0.0.0"
    ipaddress.ip_address(host.strip("[]"))
    return f"{host}:{int(port)}"


_FORMS: dict[str, Callable[[Any], Any]] = {
    "word": lambda text: text.strip().lower(),
    "count": int,
    "duration": units.parse_duration,
    "size": units.parse_size,
    "floor": _floor,
    "path": _path,
    "folder": _folder,
    "socket": lambda text: _path(text.removeprefix("unix://").removeprefix("unix:")),
    "address": _host_and_port,
    "store": lambda text: str(address.store(text)),
    "url": _url,
    "registries": lambda hosts: tuple(map(address.registry, hosts)),
    "keys": lambda keys: tuple(map(address.public_key, keys)),
    "runtimes": _runtimes,
}


def _value(written: object, kind: Any, rule: Rule) -> object:
    # A number or a flag may be written with or without quotes.
    given = msgspec.convert(written, kind) if kind in (str, tuple[str, ...]) else str(written)
    if rule.off is not None and given.strip().lower() == rule.off:
        return 0 if rule.off else ""
    value = _FORMS[rule.form](given)
    amount = len(value.encode()) if isinstance(value, str) else value
    if isinstance(amount, int | float):
        _require(rule.least <= amount <= rule.most or (rule.off and amount == 0))
    return msgspec.convert(value, kind, strict=False)


def load(path: str | None = None) -> Settings:
    """Without a path, a missing default file means the default settings."""
    if path is None and not os.path.lexists(DEFAULT_PATH):
        return Settings()
    path = DEFAULT_PATH if path is None else path
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise WarmpodError(
            f"{printable(path)}: {error.strerror}", "Give a readable TOML file with --config."
        ) from None
    return parse(data, printable(path))


def _likely_meaning(key: str, written: object) -> str:
    """What its writer may have meant, if a value is ambiguous."""
    try:
        number, unit = units.split_quantity(str(written))
    except ValueError:
        return ""
    is_duration = KEYS[key][1].form == "duration"
    if unit == "m" and is_duration and (key in _LIFETIMES or "M" in str(written)):
        return f'"{number:g}min" for minutes, or "{30 * number:g}d" for months'
    if unit or not number:
        return ""
    if KEYS[key][1].form == "floor" and number < 1 << 20:
        size = f'"{number:g}Gi"'
        likely = f'"{100 * number:g}%"' if number < 1 else f'"{number:g}%" or {size}'
        return likely if number < 100 else size
    if key in _LIFETIMES and number < 3600:
        return f'"{number:g}d" or "{number:g}s"'
    return f'"{number:g}m" or "{number:g}s"' if key in _LONG_TIMEOUTS and number < 60 else ""


def parse(data: bytes, path: str) -> Settings:
    values: dict[str, Any] = {}
    for key, value in _flatten(_document(data, path)):
        if key not in KEYS:
            raise WarmpodError(
                f"{path}: unknown key {quoted(key)}",
                f"The nearest valid one is {nearest(key, KEYS)}. All of them: {', '.join(KEYS)}.",
            )
        if meant := _likely_meaning(key, value):
            raise WarmpodError(
                f"{path}: {key} = {quoted(str(value))} is ambiguous", f"Write {meant}."
            )
        kind, rule = KEYS[key]
        try:
            values[key.replace(".", "_")] = _value(value, kind, rule)
        except (ValueError, msgspec.ValidationError):
            raise WarmpodError(
                f"{path}: {key} cannot be {printable(repr(value), 200)}",
                f"It must be {rule.allowed}.",
            ) from None
    settings = Settings().changed(**values)
    if os.path.realpath(settings.listen) == os.path.realpath(settings.containerd):
        raise WarmpodError(
            f"{path}: listen and containerd name the same socket",
            "listen must be a socket of warmpod's own, such as /run/warmpod/cri.sock.",
        )
    return settings


def text_of(data: bytes) -> str:
    """As valid TOML, in which a bare 20% has its quotes."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return _BARE_SHARE.sub(r'\1"\2"', data.decode("utf-16" if utf16 else "utf-8-sig"))


def _document(data: bytes, path: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise WarmpodError(f"{path}: larger than 64 KiB", "Check that this is warmpod's config.")
    try:
        return toml.loads(text_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise WarmpodError(f"{path}: line {line} is not UTF-8", "Save the file as UTF-8.") from None
    except ValueError as error:
        raise WarmpodError(
            f"{path}: not valid TOML: {printable(str(error))}",
            'Write each setting as key = "value".',
        ) from None


def _flatten(document: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        if isinstance(value, dict) and name not in KEYS and (value or name in _SECTIONS):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value
