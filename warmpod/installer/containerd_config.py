"""Give each of containerd's runtime handlers a copy that runs warmpod's wrapper."""

import glob
import os
import re
from typing import Any, NamedTuple

import tomli
import tomlkit

from warmpod.api.errors import WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.cri_proxy.handlers import OURS, is_ours
from warmpod.installer import edits
from warmpod.installer.edits import Read

Table = dict[str, Any]

_OLD, _NEW = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
_SHIM = "io.containerd.runc.v2"
_BUILT_IN = {"runtime_type": _SHIM}
# Others, such as gVisor's and Kata's, cannot restore from CRIU's images.
_WRAPPABLE = re.compile(r"runc|crun|nvidia-container-runtime.*")
_BEGIN = (
    "# BEGIN warmpod. `warmpod install` writes these lines, and `warmpod uninstall` removes them."
)
_END = "# END warmpod"
_BLOCK = re.compile(r"(?:^\r?\n)?^# BEGIN warmpod.*?^# END warmpod[^\n]*\n?", re.M | re.S)
_BASE_TEMPLATE = '{{ template "base" . }}\n'


class Wrapping(NamedTuple):
    # The file that gets warmpod's handlers, and all of its new content.
    path: str
    content: bytes
    # The handlers that were copied. "" stands for the default.
    handlers: tuple[str, ...]
    runtimes: tuple[str, ...]
    notes: tuple[str, ...]


def wrap(
    main: str, is_modern: bool, is_generated: bool, settings: Settings, read: Read
) -> Wrapping:
    """`is_modern` is for containerd 2 and later. k3s and RKE2 generate `main` at each start."""
    files = _load(main, read)
    version = _version(main, files[main], is_modern)
    path = main
    if not is_modern:
        # containerd 1 takes a plugin's whole table from the last file that has one.
        path = next((p for p in reversed(files) if _OLD in files[p].get("plugins", {})), main)
        files = {path: files[path]}
        is_generated = is_generated and path == main
    merged: Table = {}
    for document in files.values():
        for plugin in (_OLD, _NEW):
            _merge(merged, document.get("plugins", {}).get(plugin, {}).get("containerd", {}))
    spelled = {name: t for name, t in merged.get("runtimes", {}).items() if not is_ours(name)}
    known = {**spelled, "runc": _BUILT_IN | spelled.get("runc", {})}
    default = merged.get("default_runtime_name") or "runc"
    copies, runtimes, notes = _wrapped_copies(
        {"": known.get(default, {}), **known}, version, settings
    )
    # containerd 1 also forgets its built-in handler once a file names any other.
    extra = {"runc": _BUILT_IN} if not is_modern and "runc" not in spelled else {}
    tables = extra | {f"{OURS}-{name}" if name else OURS: copy for name, copy in copies.items()}
    plugin = _OLD if version == 2 else _NEW
    body = tomlkit.dumps({"plugins": {plugin: {"containerd": {"runtimes": tables}}}})
    if is_generated:
        path = _template(main, version)
        old = edits.text(read(path)) or _BASE_TEMPLATE
        body = body.replace("{{", '{{"{{"}}')
    else:
        old = edits.text(read(path))
        if path == main and not files[main]:
            old = edits.appended(old, f"version = {version}\n")
    content = os.fsencode(edits.appended(old, f"\n{_BEGIN}\n{body.rstrip()}\n{_END}\n"))
    if not is_generated:
        _parse(path, content, "Write its runtimes as [tables], not inline, so that more fit in.")
    return Wrapping(path, content, tuple(copies), runtimes, notes)


def unwrap(content: bytes) -> bytes:
    """Remove warmpod's handlers, even if a tool has rewritten the file without its comments."""
    whole = edits.text(content)
    cut = _BLOCK.sub("", whole)
    try:
        document = tomlkit.parse(whole)
    except ValueError:
        # A template, which only people edit.
        return os.fsencode(cut)
    for runtimes in _runtime_tables(document):
        for name in list(filter(is_ours, runtimes)):
            del runtimes[name]
    careful = re.sub(r"(?m)^# (BEGIN|END) warmpod.*\n?", "", tomlkit.dumps(document))
    # The operator may have put something of their own between the two marks.
    return os.fsencode(cut if _meaning(cut) == _meaning(careful) else careful)


def _meaning(text: str) -> Table | None:
    def pruned(table: Table) -> Table:
        inner = {k: pruned(v) if isinstance(v, dict) else v for k, v in table.items()}
        return {key: value for key, value in inner.items() if value != {}}

    try:
        document = tomli.loads(text)
    except ValueError:
        return None
    for runtimes in _runtime_tables(document):
        if runtimes == {"runc": _BUILT_IN}:
            runtimes.clear()
    return pruned(document)


def _runtime_tables(document: Any) -> list[Any]:
    plugins = document.get("plugins", {})
    return [plugins.get(p, {}).get("containerd", {}).get("runtimes", {}) for p in (_OLD, _NEW)]


def can_wrap(runtime_type: str, runtime: str) -> bool:
    return runtime_type == _SHIM and bool(_WRAPPABLE.fullmatch(os.path.basename(runtime)))


def _wrapped_copies(
    known: Table, version: int, settings: Settings
) -> tuple[Table, tuple[str, ...], tuple[str, ...]]:
    copies: Table = {}
    runtimes: dict[str, str] = {}
    notes = []
    for name, handler in known.items():
        options, label = handler.get("options", {}), printable(name) or "(the default)"
        runtime = options.get("BinaryName") or "runc"
        wrapper = settings.wrapper_for(runtime)
        if not can_wrap(handler.get("runtime_type", ""), runtime):
            notes.append(f"Pods of the handler {label} will start cold: it is not runc or crun.")
        elif runtimes.setdefault(wrapper, runtime) != runtime:
            notes.append(
                f"Pods of the handler {label} will start cold: its runtime has the same file name"
                f" as {printable(runtimes[wrapper])}. Give both the same BinaryName."
            )
        else:
            # An imported file may be of the other version, which has another name for one key.
            old, new = ("sandbox_mode", "sandboxer")[:: 1 if version > 2 else -1]
            copy = {new if key == old else key: value for key, value in handler.items()}
            copies[name] = copy | {"options": options | {"BinaryName": wrapper}}
    if not copies:
        raise WarmpodError("containerd has no handler that runs runc or crun", "Add one first.")
    return copies, tuple(runtimes.values()), tuple(notes)


def _load(main: str, read: Read) -> dict[str, Table]:
    """The config file and its imports, in the order in which containerd reads them."""
    files: dict[str, Table] = {}
    pending = [main]
    while pending:
        if (path := pending.pop(0)) in files:
            continue
        files[path] = _parse(path, read(path), "Correct it: containerd would not start with it.")
        for pattern in files[path].get("imports", []):
            pattern = os.path.normpath(os.path.join(os.path.dirname(path), pattern))
            pending += sorted(glob.glob(pattern)) if "*" in pattern else [pattern]
    return files


def _parse(path: str, data: bytes | None, fix: str) -> Table:
    try:
        return tomli.loads(edits.text(data).removeprefix("\ufeff"))
    except ValueError as error:
        detail = f"{printable(path)} cannot take warmpod's handlers: {printable(str(error))}"
        raise WarmpodError(detail, fix) from None


def _version(path: str, document: Table, is_modern: bool) -> int:
    if not document:
        return 3 if is_modern else 2
    if not isinstance(version := document.get("version"), int) or version < 2:
        raise WarmpodError(
            f"{printable(path)} is in containerd's first config format",
            "Bring it to version 2 or 3, for example with `containerd config migrate`.",
        )
    return version


def _merge(into: Table, other: Table) -> None:
    for key, value in other.items():
        if isinstance(value, dict):
            _merge(into.setdefault(key, {}), value)
        else:
            into[key] = value


def _template(generated: str, version: int) -> str:
    name = "config.toml.tmpl" if version == 2 else "config-v3.toml.tmpl"
    return os.path.join(os.path.dirname(generated), name)
