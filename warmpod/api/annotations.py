"""What a pod asks for through its warmpod.io/ annotations."""

import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import msgspec

from warmpod.api import address
from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.api.spelling import nearest
from warmpod.api.units import parse_duration
from warmpod.snapshot import hazards
from warmpod.snapshot.host import GpuSharing

PREFIX = "warmpod.io/"
# The type of the condition that warmpod sets on a pod.
CONDITION = f"{PREFIX}Restored"
SLEEP_CONDITION = f"{PREFIX}Asleep"
MAX_VALUE_LENGTH = 16384
MAX_LIST_ITEMS = 128
_MAX_PROBLEMS = 4
_DAY = 86400
# For a snapshot whose start-up fetched anything.
DEFAULT_MAX_AGE = 7 * _DAY
# Seconds by default and at most. The kubelet is waiting while the last two run.
_CALL_TIMEOUTS = {
    "warmup": (600, 3600),
    "before-capture": (600, 3600),
    "after-restore": (30, 60),
    "verify": (30, 60),
}

_URL = re.compile(
    r"(?P<scheme>https?|tcp|grpc)://(?:localhost|127\.0\.0\.1|0\.0\.0\.0)?:(?P<port>[0-9]{1,5})"
    r"(?P<path>/[!-~]*)?",
    re.IGNORECASE | re.ASCII,
)
_TIMEOUT = re.compile(r"timeout=(\S+)\s+(.*)", re.IGNORECASE | re.DOTALL)
_EXEC = re.compile(r"exec\s+(.+)", re.IGNORECASE | re.DOTALL)
_PYTHON = re.compile(r"python\s+(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)", re.IGNORECASE)
_HTTP = re.compile(r"(?:(GET|POST|PUT)\s+)?(http\S+)\s*(.*)", re.IGNORECASE | re.DOTALL)


class Mode(Enum):
    AUTO = "auto"
    RESTORE = "restore"
    CAPTURE = "capture"
    OFF = "off"
    # No word asks for this. The pod has warmpod.io/resume, and uses no snapshot.
    RESUME = "resume"


class Depth(Enum):
    """Where a sleeping container's memory waits."""

    RAM = "ram"
    DISK = "disk"


_MODES = (
    {mode.value: mode for mode in Mode if mode is not Mode.RESUME}
    | dict.fromkeys(("true", "yes", "on", "enabled"), Mode.AUTO)
    | dict.fromkeys(("false", "no", "disabled"), Mode.OFF)
)


class Annotations(msgspec.Struct, frozen=True):
    mode: Mode
    """`auto` restores the pod if a snapshot fits, and otherwise starts it cold and captures it.
    `restore` never captures. `capture` always starts cold and takes a new snapshot. `off` turns
    warmpod off for the pod. `true`, `yes`, `on` and `enabled` mean `auto`, and `false`, `no` and
    `disabled` mean `off`.
    """
    containers: tuple[str, ...] = ()
    """The containers to handle, separated by commas. The default is those with a GPU. If none has
    one, it is the one that `kubectl.kubernetes.io/default-container` names, or else the first. One
    pod gives a snapshot of each. Init containers and native sidecars are never handled.
    """
    ready: Probe | None = None
    """The signal to capture: `http://:8000/health`, `https://…`, `tcp://:8000`,
    `grpc://:8000/SERVICE` or `control-dir`. By default, warmpod uses the probes or the ports in the
    spec.
    """
    warmup: Probe | None = None
    """A hook that runs once the source pod is ready. Use it to get lazy initialization into the
    snapshot.
    """
    before_capture: Probe | None = None
    """A hook that runs just before the capture."""
    after_restore: Probe | None = None
    """A hook that runs in each restored pod before it receives traffic. It also runs in a source
    pod that ran `before-capture`.
    """
    verify: Probe | None = None
    """A hook whose answer each restored pod must repeat before it receives traffic. vLLM and SGLang
    are checked without it.
    """
    source: str = ""
    """Restore only this snapshot, and never capture. The value is an id, a prefix of an id, a name,
    or an image. The snapshot must come from the same namespace, and must still fit. A miss is a
    warning.
    """
    version: str = ""
    """Free text that becomes part of the fingerprint. Change it to get a new snapshot."""
    max_age: float | None = None
    """A snapshot that is older is renewed. It takes 1 s to 3,650 days, with a unit: `12h` or `30d`.
    The default is `7d` if start-up fetched anything, and otherwise no limit.
    """
    ignore_env: tuple[str, ...] = ()
    """Environment variables to leave out of the fingerprint, separated by commas. `*` matches any
    text. Restored Python processes get the new values, and start-up may keep a copy of the old
    ones.
    """
    ignore_paths: tuple[str, ...] = ()
    """Absolute paths in the container, separated by commas, that may change without making the
    snapshot stale. A directory covers everything in it, and `*` matches any text.
    """
    gpu_sharing: GpuSharing | None = None
    """`none` or `ipc`. It declares how the container's processes share GPU memory. Only programs
    with several CUDA processes need it, and vLLM and SGLang do not.
    """
    accept: tuple[str, ...] = ()
    """Kinds of finding, separated by commas, that do not matter to this workload. The pod is then
    captured and restored in spite of them.
    """
    sleep_after: float = 0
    """The container sleeps after this long without use. It takes 1 s to 30 days, with a unit:
    `90s`, `5m` or `1h30m`.
    """
    sleep_to: Depth = Depth.RAM
    """`ram`, the default, or `disk`: where a sleeping container's memory waits."""
    resume: bool = False
    """`auto` saves the container when its pod is evicted, preempted or deleted, and the pod that
    takes its place goes on from there. It needs no other annotation. The default is `off`.
    """
    save_every: float = 0
    """With `resume`, the container is also saved this often while it runs, in case its node dies.
    It takes 1 s to 1 day, with a unit: `30m` or `2h`.
    """

    @property
    def may_restore(self) -> bool:
        """From a snapshot, which a save is not."""
        return self.mode in (Mode.AUTO, Mode.RESTORE)


def are_present(annotations: Mapping[str, str]) -> bool:
    return any(key.lower().startswith(PREFIX) for key in annotations)


def parse(annotations: Mapping[str, str]) -> Annotations | None:
    """Returns None if the pod does not use warmpod."""
    request, problems = read(annotations)
    if problems:
        raise _bad("; ".join(list(problems.values())[:_MAX_PROBLEMS]))
    return request


def read(annotations: Mapping[str, str]) -> tuple[Annotations | None, dict[str, str]]:
    """What the sound annotations ask for, and what is wrong with each of the others, by name."""
    given = {
        key[len(PREFIX) :].lower(): value.strip()
        for key, value in annotations.items()
        if key.lower().startswith(PREFIX)
    }
    if not given or _MODES.get(given.get("snapshot", "").lower()) is Mode.OFF:
        return None, {}
    has_no_use = given.keys().isdisjoint(("snapshot", "from"))
    if has_no_use and _MODES.get(given.get("resume", "").lower()) is Mode.OFF:
        return None, {}
    problems = {}
    for name, value in sorted(given.items()):
        if name not in NAMES:
            problems[name] = (
                f"{quoted(PREFIX + name)} is not a known annotation;"
                f" the nearest is {PREFIX}{nearest(name, NAMES)}"
            )
        elif len(value) > MAX_VALUE_LENGTH:
            problems[name] = f"{PREFIX}{name} is longer than {MAX_VALUE_LENGTH} characters"
    # A misspelt name may be the very one that is missing.
    names = [name for name in NAMES if name in given or (name == "snapshot" and not problems)]
    fields: dict[str, Any] = {"mode": Mode.AUTO}
    for name in (name for name in names if name not in problems):
        try:
            fields[field_of(name)] = _READERS[name](given, name)
        except SnapshotError as failure:
            problems[name] = failure.detail
    return Annotations(**fields), problems


def field_of(name: str) -> str:
    return _FIELDS.get(name, name.replace("-", "_"))


def _bad(detail: str) -> SnapshotError:
    return SnapshotError(Reason.BAD_ANNOTATION, detail)


def _mode(given: Mapping[str, str]) -> Mode:
    if "snapshot" not in given:
        if given.get("from"):
            return Mode.RESTORE
        # Each has a message of its own if it is wrong.
        if "resume" in given or "save-every" in given:
            return Mode.RESUME
        raise _bad(f"{PREFIX}{min(given)} has no effect without {PREFIX}snapshot: auto")
    word = given["snapshot"]
    if word.lower() not in _MODES:
        raise _bad(
            f"{PREFIX}snapshot cannot be {quoted(word)}; it takes auto, restore, capture or off,"
            f" and the nearest is {_MODES[nearest(word, _MODES)].value}"
        )
    mode = _MODES[word.lower()]
    if mode is Mode.CAPTURE and given.get("from"):
        raise _bad(f"{PREFIX}from asks for a restore, but {PREFIX}snapshot is capture")
    return Mode.RESTORE if given.get("from") else mode


def _sharing(word: str) -> GpuSharing:
    try:
        return GpuSharing(word.lower())
    except ValueError:
        raise _bad(f"{PREFIX}gpu-sharing cannot be {quoted(word)}; it takes none or ipc") from None


def _duration(name: str, text: str, most_days: int) -> float:
    """A bare number is refused, because 5 could mean seconds or minutes."""
    with suppress(ValueError):
        parts = re.findall(r"[0-9.]+\s*[^0-9.]*", text)
        seconds = sum(map(parse_duration, parts))
        if "".join(parts) == text and text[-1:].isalpha() and 1 <= seconds <= most_days * _DAY:
            return seconds
    raise _bad(
        f"{PREFIX}{name} cannot be {quoted(text)}; it takes a duration from 1s to {most_days}d with"
        " its unit, such as 90s, 5m or 1h30m"
    )


def _depth(given: Mapping[str, str]) -> Depth:
    if "sleep-after" not in given:
        raise _bad(f"{PREFIX}sleep-to has no effect without {PREFIX}sleep-after")
    try:
        return Depth((word := given["sleep-to"]).lower())
    except ValueError:
        raise _bad(f"{PREFIX}sleep-to cannot be {quoted(word)}; it takes ram or disk") from None


def _resume(word: str) -> bool:
    if (mode := _MODES.get(word.lower())) not in (Mode.AUTO, Mode.OFF):
        raise _bad(f"{PREFIX}resume cannot be {quoted(word)}; it takes auto or off")
    return mode is Mode.AUTO


def _save_every(given: Mapping[str, str], name: str) -> float:
    if "resume" not in given:
        raise _bad(f"{PREFIX}{name} has no effect without {PREFIX}resume: auto")
    return _duration(name, given[name], 1)


def _kinds(items: tuple[str, ...]) -> tuple[str, ...]:
    for item in items:
        if item.lower() not in (*hazards.KINDS, *hazards.FORMER_KINDS):
            raise _bad(
                f"{PREFIX}accept names {quoted(item)}, which is not a kind of finding;"
                f" the nearest is {nearest(item, hazards.KINDS)}"
            )
    return tuple(item.lower() for item in items)


def _source(text: str) -> str:
    try:
        return str(address.image(text)) if address.is_image(text) else text
    except ValueError:
        raise _bad(
            f"{PREFIX}from cannot be {quoted(text)}; it takes a snapshot's id or name, or an image"
            " with its registry, such as registry.example/llm-snapshots:v1"
        ) from None


def _items(given: Mapping[str, str], name: str, separators: str = r"[,\s]") -> tuple[str, ...]:
    items = {item.strip() for item in re.split(separators, given.get(name, ""))} - {""}
    if len(items) > MAX_LIST_ITEMS:
        raise _bad(f"{PREFIX}{name} has more than {MAX_LIST_ITEMS} items")
    return tuple(sorted(items))


def _paths(items: tuple[str, ...]) -> tuple[str, ...]:
    for item in items:
        if not item.startswith("/"):
            raise _bad(f"{PREFIX}ignore-paths takes absolute paths, and {quoted(item)} is not one")
    return tuple(item.rstrip("/") for item in items)


def _url(text: str) -> Probe | None:
    match = _URL.fullmatch(text)
    if not match or not 0 < int(match["port"]) < 65536:
        return None
    protocol, path = Protocol(match["scheme"].lower()), match["path"] or "/"
    if protocol is Protocol.TCP and path != "/":
        return None
    is_http = protocol in (Protocol.HTTP, Protocol.HTTPS)
    return Probe(protocol, int(match["port"]), path if is_http else path[1:])


def _ready(text: str) -> Probe:
    if text.lower() == Protocol.CONTROL_DIR.value:
        return Probe(Protocol.CONTROL_DIR)
    if probe := _url(text):
        return probe
    raise _bad(
        f"{PREFIX}ready cannot be {quoted(text)}; it takes http://:8000/health, tcp://:8000,"
        " grpc://:8000 or control-dir, with no host"
    )


def _call(given: Mapping[str, str], name: str) -> Probe:
    text, (timeout, longest) = given[name], _CALL_TIMEOUTS[name]
    try:
        limit = _TIMEOUT.fullmatch(text)
        seconds = parse_duration(limit[1]) if limit else timeout
        call = _action(limit[2] if limit else text)
    except ValueError:
        raise _bad(
            f"{PREFIX}{name} takes exec COMMAND, python MODULE:FUNCTION, or [METHOD] URL [BODY]"
            ' with no host in the URL, such as POST http://:8000/v1/completions {"prompt": "Hi"}.'
            " Each may start with timeout=30s"
        ) from None
    if not 0 < seconds <= longest:
        raise _bad(f"the timeout in {PREFIX}{name} must be above 0 and at most {longest} s")
    return msgspec.structs.replace(call, timeout=seconds)


def _verify(given: Mapping[str, str], name: str) -> Probe:
    if given.get("ready", "").lower() == Protocol.CONTROL_DIR.value:
        raise _bad(
            f"{PREFIX}verify needs a server that answers before the capture, and with"
            f" {PREFIX}ready: control-dir it is waiting; remove one of the two"
        )
    return _call(given, name)


def _action(text: str) -> Probe:
    if (match := _EXEC.fullmatch(text)) and "\0" not in text:
        return Probe(Protocol.EXEC, command=tuple(shlex.split(match[1])))
    if match := _PYTHON.fullmatch(text):
        return Probe(Protocol.PYTHON, command=match.groups())
    match = _HTTP.fullmatch(text)
    probe = _url(match[2]) if match else None
    if not match or not probe:
        raise ValueError(text)
    method, body = match[1], match[3]
    return msgspec.structs.replace(
        probe,
        method=method.upper() if method else "POST" if body else "GET",
        headers=(("Content-Type", "application/json"),) if body else (),
        body=body,
    )


_FIELDS = {"snapshot": "mode", "from": "source"}
_READERS: dict[str, Callable[[Mapping[str, str], str], object]] = {
    "snapshot": lambda given, _: _mode(given),
    "containers": _items,
    "ready": lambda given, name: _ready(given[name]),
    **dict.fromkeys(_CALL_TIMEOUTS, _call),
    "verify": _verify,
    "from": lambda given, name: _source(given[name]),
    "version": lambda given, name: given[name],
    "max-age": lambda given, name: _duration(name, given[name], 3650),
    "ignore-env": _items,
    "ignore-paths": lambda given, name: _paths(_items(given, name, separators=r"[,\n]")),
    "gpu-sharing": lambda given, name: _sharing(given[name]),
    "accept": lambda given, name: _kinds(_items(given, name)),
    "sleep-after": lambda given, name: _duration(name, given[name], 30),
    "sleep-to": lambda given, _: _depth(given),
    "resume": lambda given, name: _resume(given[name]),
    "save-every": _save_every,
}
NAMES = tuple(_READERS)
