"""Read the config file. A wrong one is refused with the file, the key and what is allowed."""

import codecs
import ipaddress
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tomli

from warmpod.api import address, units
from warmpod.api.errors import WarmpodError, printable, quoted
from warmpod.api.settings import Compress, Floor, Settings
from warmpod.api.spelling import nearest

DEFAULT_PATH = "/etc/warmpod/config.toml"
MAX_BYTES = 1 << 20
# A socket's path has room for 107 bytes, and run_dir holds sockets.
_MAX_SOCKET_PATH = 107
_MAX_RUN_DIR = 90


class ValueType(NamedTuple):
    allowed: str
    parse: Callable[[Any], object]


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _path(value: Any, limit: int = 1024) -> str:
    _require(isinstance(value, str) and value.startswith("/") and value.isprintable())
    _require(len(value.encode()) <= limit)
    return os.path.normpath(str(value))


def _folder(value: Any, limit: int = 1024) -> str:
    # CRIU's config file cannot quote these.
    _require(isinstance(value, str) and not set(value) & set(' "#\\') and value.strip("/"))
    return _path(value, limit)


def _socket(value: Any) -> str:
    _require(isinstance(value, str))
    return _path(value.removeprefix("unix://").removeprefix("unix:"), _MAX_SOCKET_PATH)


def _number_text(value: Any) -> str:
    _require(isinstance(value, str | int | float) and not isinstance(value, bool))
    return str(value)


def _duration(value: Any) -> float:
    seconds = units.parse_duration(_number_text(value))
    _require(1 <= seconds <= 7 * 86400)
    return seconds


def _life(value: Any) -> float:
    text = _number_text(value)
    seconds = 0 if text.strip().lower() == "never" else units.parse_duration(text)
    _require(seconds == 0 or seconds >= 1)
    return seconds


def _quota(value: Any) -> int:
    text = _number_text(value)
    size = 0 if text.strip().lower() == "none" else units.parse_size(text)
    # A bare 200 is more likely a missing unit than 200 bytes, and would empty the store.
    _require(size == 0 or size >= 1 << 20)
    return size


def _shared(value: Any) -> str:
    _require(isinstance(value, str))
    return str(address.store(value)) if value.strip() else ""


def _registries(value: Any) -> tuple[str, ...]:
    _require(isinstance(value, list) and all(isinstance(entry, str) for entry in value))
    return tuple(map(address.registry, value))


def _floor(value: Any) -> Floor:
    text = _number_text(value)
    number, unit = units.split_quantity(text)
    if unit != "%":
        return Floor(size=units.parse_size(text))
    _require(number < 100)
    return Floor(share=number / 100)


def _runtimes(value: Any) -> tuple[str, ...]:
    _require(isinstance(value, list) and value)
    for runtime in value:
        _require(isinstance(runtime, str) and runtime.isprintable())
        _require(os.path.basename(runtime) not in ("", ".", ".."))
        _require(runtime.startswith("/") or "/" not in runtime)
    _require(len({os.path.basename(runtime) for runtime in value}) == len(value))
    return tuple(value)


def _one_of(*words: str) -> ValueType:
    def parse_word(value: Any) -> str:
        word = str(value).strip().lower()
        _require(word in words)
        return word

    return ValueType(f"one of {', '.join(words)}", parse_word)


def _host_and_port(value: Any) -> str:
    _require(isinstance(value, str))
    host, _, port = str(value).strip().rpartition(":")
    if not host and not port:
        return ""
    _require(0 < int(port) < 65536)
    host = "127.0.0.1" if host == "localhost" else host or "0.0.0.0"
    ipaddress.ip_address(host.strip("[]"))
    return f"{host}:{int(port)}"


def _count(least: int, most: int) -> ValueType:
    def parse_count(value: Any) -> int:
        count = int(_number_text(value))
        _require(least <= count <= most)
        return count

    return ValueType(f"a whole number from {least} to {most}", parse_count)


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    _require(word in ("true", "false"))
    return word == "true"


_SOCKET = ValueType(
    f"an absolute path of at most {_MAX_SOCKET_PATH} bytes, or unix://PATH", _socket
)
_FOLDER = "a folder's absolute path, without spaces, quotes, backslashes or #"
_DURATION = ValueType('a duration from "1s" to "7d", such as "90s" or "30m"', _duration)
_FLAG = ValueType("true or false", _flag)
KEYS = {
    "listen": _SOCKET,
    "containerd": _SOCKET,
    "state_dir": ValueType(_FOLDER, _folder),
    "run_dir": ValueType(
        f"{_FOLDER}, up to {_MAX_RUN_DIR} bytes", lambda v: _folder(v, _MAX_RUN_DIR)
    ),
    "runtimes": ValueType('a list of differently named programs, such as ["runc"]', _runtimes),
    "log_level": _one_of("debug", "info", "warning", "error"),
    "log_format": _one_of("text", "json"),
    "metrics.listen": ValueType(
        'an address and a port, such as "127.0.0.1:9478", or ""', _host_and_port
    ),
    "kubernetes.kubeconfig": ValueType(
        'an absolute path, or "" for no API server', lambda v: "" if v == "" else _path(v)
    ),
    "store.min_free": ValueType('a size such as "200Gi", or a share such as "20%"', _floor),
    "store.max_size": ValueType('a size of at least "1Mi", such as "500Gi", or "none"', _quota),
    "store.expire_after": ValueType('a duration such as "30d", or "never"', _life),
    "store.shared": ValueType(
        'a folder\'s absolute path, s3://BUCKET/PREFIX, oci://REGISTRY/REPOSITORY, or ""', _shared
    ),
    "store.registries": ValueType(
        'a list of hosts, such as ["registry.example:5000"]', _registries
    ),
    "store.timeout": _DURATION,
    "store.lease": _DURATION,
    "security.key_file": ValueType("an absolute path", _path),
    "security.encrypt": _FLAG,
    "capture.ready_timeout": _DURATION,
    "capture.dump_timeout": _DURATION,
    "capture.concurrency": _count(1, 64),
    "restore.concurrency": _count(1, 64),
    "restore.queue": _count(0, 1000),
    "memory.loader": _FLAG,
    "memory.huge_pages": _FLAG,
    "memory.read_ahead": _FLAG,
    "memory.compress": ValueType(
        "auto, always or never", lambda v: Compress(str(v).strip().lower())
    ),
    "gpu.timeout": _DURATION,
    "gpu.resident_helper": _FLAG,
    "gpu.driver_root": ValueType(
        'an absolute path, or "" to search the usual places', lambda v: "" if v == "" else _path(v)
    ),
}
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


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


def parse(data: bytes, path: str) -> Settings:
    values: dict[str, Any] = {}
    for key, value in _flatten(_document(data, path)):
        if key not in KEYS:
            raise WarmpodError(
                f"{path}: unknown key {quoted(key)}",
                f"The nearest valid one is {nearest(key, KEYS)}. All of them: {', '.join(KEYS)}.",
            )
        try:
            values[key.replace(".", "_")] = KEYS[key].parse(value)
        except ValueError:
            raise WarmpodError(
                f"{path}: {key} cannot be {printable(repr(value), 200)}",
                f"It must be {KEYS[key].allowed}.",
            ) from None
    settings = Settings().changed(**values)
    if os.path.realpath(settings.listen) == os.path.realpath(settings.containerd):
        raise WarmpodError(
            f"{path}: listen and containerd name the same socket",
            "listen must be a socket of warmpod's own, such as /run/warmpod/cri.sock.",
        )
    return settings


def _document(data: bytes, path: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise WarmpodError(f"{path}: larger than 1 MiB", "Check that this is warmpod's config.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomli.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise WarmpodError(f"{path}: line {line} is not UTF-8", "Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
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
