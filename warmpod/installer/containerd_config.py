"""Give each of containerd's runtime handlers a copy that runs warmpod's wrapper."""

import functools
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

import tomlkit

from warmpod.api import toml
from warmpod.api.errors import WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.cri_proxy.serving.handlers import OURS, is_ours
from warmpod.installer import containerd_imports as imports
from warmpod.installer import edits
from warmpod.installer.edits import ReadFile

TomlTable = dict[str, Any]

_OLD, _NEW = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
_SHIM = "io.containerd.runc.v2"
_BUILT_IN = {"runtime_type": _SHIM}
# Others, such as gVisor's and Kata's, cannot restore from CRIU's images.
_WRAPPABLE = re.compile(r"runc|crun|nvidia-container-runtime.*")
_BEGIN = (
    "# BEGIN warmpod. `warmpod install` writes these lines, and `warmpod uninstall` removes them."
)
_HEADING = """\
# warmpod writes this file, and writes it again when containerd's other files change.
# containerd 1 reads all of its CRI settings from here alone. Change those in your own files.
"""
_END = "# END warmpod"
_BLOCK = re.compile(r"(?:^\r?\n)?^# BEGIN warmpod.*?^# END warmpod[^\n]*\n?", re.M | re.S)
_BASE_TEMPLATE = '{{ template "base" . }}\n'


class Wrapping(NamedTuple):
    # The new content of each file.
    files: dict[str, bytes]
    # The handlers that were copied. "" stands for the default.
    handlers: tuple[str, ...]
    runtimes: tuple[str, ...]
    notes: tuple[str, ...]


def wrap(
    main: str, is_modern: bool, is_generated: bool, settings: Settings, read: ReadFile
) -> Wrapping:
    """`is_modern` is for containerd 2 and later. k3s and RKE2 generate `main` at each start."""

    @functools.cache
    def document(path: str) -> TomlTable:
        return _parse(path, read(path), "Correct it: containerd would not start with it.")

    def imports_of(path: str) -> list[str]:
        return [p for p in document(path).get("imports", []) if not imports.is_own_pattern(p)]

    version = _version(main, document(main), is_modern)
    plugins = [document(path).get("plugins", {}) for path in imports.order(main, imports_of)]
    if not is_modern:
        # containerd 1 takes a plugin's whole table from the last file that has one.
        plugins = [found for found in plugins if _OLD in found][-1:]
    merged: TomlTable = {}
    for found in plugins:
        for plugin in (_OLD, _NEW):
            _merge(merged, found.get(plugin, {}).get("containerd", {}))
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
    own, patterns = (
        (imports.drop_in(main, imports_of), []) if is_generated else imports.added(main, imports_of)
    )
    if own is None:
        body = tomlkit.dumps({"plugins": {plugin: {"containerd": {"runtimes": tables}}}})
        block = f"\n{_BEGIN}\n{body.rstrip()}\n{_END}\n".replace("{{", '{{"{{"}}')
        old = edits.text(read(path := _template(main, version))) or _BASE_TEMPLATE
        return Wrapping(
            {path: os.fsencode(edits.appended(old, block))}, tuple(copies), runtimes, notes
        )
    table = {} if is_modern or not plugins else plugins[0][_OLD]
    ours = table.setdefault("containerd", {}).setdefault("runtimes", {})
    ours |= dict(sorted((_earlier_handlers(own) | tables).items()))
    text = _HEADING + tomlkit.dumps({"version": version, "plugins": {plugin: table}})
    files = {own: os.fsencode(text)}
    if patterns:
        original = unwrap(read(main) or b"")
        files[main] = imports.with_patterns(edits.text(original), patterns, version)
    return Wrapping(files, tuple(copies), runtimes, notes)


def _earlier_handlers(own: str) -> TomlTable:
    """Running pods need a copy even after its original has gone."""
    with suppress(WarmpodError):
        tables = _runtime_tables(_parse(own, edits.read(own), ""))
        return {name: table for some in tables for name, table in some.items() if is_ours(name)}
    return {}


def unwrap(content: bytes) -> bytes:
    """Remove warmpod's handlers, even if a tool has rewritten the file without its comments."""
    whole = edits.text(content)
    cut = _BLOCK.sub("", whole)
    try:
        document = tomlkit.parse(whole)
    except ValueError:
        # A template, which only people edit.
        return os.fsencode(cut)
    imports.without_own(document)
    for runtimes in _runtime_tables(document):
        for name in list(filter(is_ours, runtimes)):
            del runtimes[name]
    careful = re.sub(r"(?m)^# (BEGIN|END) warmpod.*\n?", "", tomlkit.dumps(document))
    # The operator may have put something of their own between the two marks.
    return os.fsencode(cut if _meaning(cut) == _meaning(careful) else careful)


def _meaning(text: str) -> TomlTable | None:
    def pruned(table: TomlTable) -> TomlTable:
        inner = {k: pruned(v) if isinstance(v, dict) else v for k, v in table.items()}
        return {key: value for key, value in inner.items() if value != {}}

    try:
        document = toml.loads(text)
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
    known: TomlTable, version: int, settings: Settings
) -> tuple[TomlTable, tuple[str, ...], tuple[str, ...]]:
    copies: TomlTable = {}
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


def _parse(path: str, data: bytes | None, fix: str) -> TomlTable:
    try:
        return toml.loads(edits.text(data).removeprefix("\ufeff"))
    except ValueError as error:
        detail = f"{printable(path)} is not valid TOML: {printable(str(error))}"
        raise WarmpodError(detail, fix) from None


def _version(path: str, document: TomlTable, is_modern: bool) -> int:
    if not document:
        return 3 if is_modern else 2
    if not isinstance(version := document.get("version"), int) or version < 2:
        raise WarmpodError(
            f"{printable(path)} is in containerd's first config format",
            "Bring it to version 2 or 3, for example with `containerd config migrate`.",
        )
    return version


def _merge(into: TomlTable, other: TomlTable) -> None:
    for key, value in other.items():
        if isinstance(value, dict):
            _merge(into.setdefault(key, {}), value)
        else:
            into[key] = value


def _template(generated: str, version: int) -> str:
    name = "config.toml.tmpl" if version == 2 else "config-v3.toml.tmpl"
    return os.path.join(os.path.dirname(generated), name)
