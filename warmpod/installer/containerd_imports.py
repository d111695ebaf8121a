"""Have containerd read warmpod's own config file, after all the others."""

import fnmatch
import glob
import os
from collections.abc import Callable
from typing import Any

import tomlkit

from warmpod.installer import edits

NAME = "zz-warmpod.toml"
# A pattern, because containerd would not start if a file that it names were missing.
_PATTERN = "zz-warmpod*.toml"


def is_own(path: str) -> bool:
    return os.path.basename(path) == NAME


def is_own_pattern(pattern: str) -> bool:
    return pattern.endswith(_PATTERN)


def order(main: str, imports_of: Callable[[str], list[str]], own: str = "") -> list[str]:
    """The files in the order in which containerd reads them, as if `own` existed."""
    found, pending = list[str](), [main]
    while pending:
        if (path := pending.pop(0)) in found:
            continue
        found.append(path)
        for written in [] if is_own(path) else imports_of(path):
            pattern = os.path.normpath(os.path.join(os.path.dirname(path), written))
            others = {each for each in glob.glob(pattern) if not is_own(each)}
            is_ours = own.count("/") == pattern.count("/") and fnmatch.fnmatchcase(own, pattern)
            pending += (
                sorted(others | {own} if is_ours else others) if "*" in pattern else [pattern]
            )
    return found


def drop_in(main: str, imports_of: Callable[[str], list[str]]) -> str | None:
    """For a config that is generated: where a file is read last without any change to it."""
    for pattern in reversed(imports_of(main)):
        own = os.path.normpath(os.path.join(os.path.dirname(main), os.path.dirname(pattern), NAME))
        if order(main, imports_of, own)[-1] == own:
            return own
    return None


def added(main: str, imports_of: Callable[[str], list[str]]) -> tuple[str, list[str]]:
    """The path of our file, and the patterns that the main file must import last.

    NVIDIA's toolkit appends the pattern of conf.d if that is missing, and deletes the whole list if
    it is the only one. So both that and our own are listed.
    """
    top, listed = os.path.dirname(main), imports_of(main)
    usual = f"{top}/conf.d/*.toml"
    unread = {path for path in glob.glob(usual) if not is_own(path)} - {*order(main, imports_of)}
    # It must not bring in files that containerd has not been reading.
    first = [] if usual in listed or unread else [usual]

    def is_last(folder: str) -> bool:
        longer, own = [*listed, *first, f"{folder}/{_PATTERN}"], f"{folder}/{NAME}"
        return (
            order(main, lambda path: longer if path == main else imports_of(path), own)[-1] == own
        )

    folder = f"{top}/conf.d" if is_last(f"{top}/conf.d") else top
    return f"{folder}/{NAME}", [*first, f"{folder}/{_PATTERN}"]


def has_brought_in_others(main: str, now: bytes, original: bytes | None) -> bool:
    """Whether someone else's file has come to rely on the pattern of conf.d that we added."""
    usual = b"conf.d/*.toml"
    files = glob.glob(os.path.join(os.path.dirname(main), os.fsdecode(usual)))
    return usual in now and usual not in (original or b"") and not all(map(is_own, files))


def with_patterns(text: str, patterns: list[str], version: int) -> bytes:
    mark = "\ufeff" * text.startswith("\ufeff")
    document = tomlkit.parse(body := text.removeprefix(mark))
    if "imports" in document:
        listed: Any = document["imports"]
        listed.extend(patterns)
        return os.fsencode(mark + tomlkit.dumps(document))
    keys = {"imports": patterns} | ({} if document else {"version": version})
    return os.fsencode(
        mark + edits.appended("\r\n" * ("\r\n" in body), tomlkit.dumps(keys)).lstrip() + body
    )


def without_own(document: Any) -> None:
    for pattern in [each for each in document.get("imports", []) if is_own_pattern(each)]:
        document["imports"].remove(pattern)
