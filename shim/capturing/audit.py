"""What the pods restored from a snapshot will share or lose."""

from collections.abc import Iterator

import msgspec

from warmpod.api.errors import first_few, quoted
from warmpod.lifecycle.plan import CaptureOptions
from warmpod.shim.fs.usage import FileUse
from warmpod.snapshot.fingerprint import FILE
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding, NamespaceBindings

_MAX_LISTED = 8
REQUESTS = finding(
    "request-data",
    "It was taken on demand from a container that was serving, and may hold request data.",
)
UNWATCHED = finding(
    "files-unwatched",
    "Only the files that the container still had open or mapped are checked at a restore.",
)


def _some(items: list[str]) -> str:
    return first_few(sorted(set(items)), _MAX_LISTED)


def bindings(
    capture: CaptureOptions, usages: list[FileUse] | None, variables: set[str]
) -> NamespaceBindings | None:
    """`variables` are those that start-up read. Without `usages`, any file may have been read."""
    if capture.ties is None:
        return None
    files = (*capture.namespace_files, *capture.cluster_files)
    opened = {*capture.tokens, *files} if usages is None else _opened(usages)
    naming = [*capture.namespace_files, *capture.service_env]
    return msgspec.structs.replace(
        capture.ties,
        tokens=tuple(path for path in capture.tokens if path in opened),
        namespace=(*capture.ties.namespace, *(n for n in naming if n in opened | variables)),
        unread=tuple(FILE + path for path in files if path not in opened),
    )


def _opened(usages: list[FileUse]) -> set[str]:
    # The kubelet's files are links into a dated folder.
    return {
        used.volume.inside(path.partition("/")[2] if path.startswith("..") else path)
        for used in usages
        for path in used.touched
    }


def files_read(capture: CaptureOptions, usages: list[FileUse]) -> Iterator[Finding]:
    opened = _opened(usages)
    if tokens := [quoted(path) for path in capture.expiring_files if path in opened]:
        yield finding(
            "token-read",
            f"The source pod read {_some(tokens)}.",
        )
    if own := [quoted(path) for path in capture.naming_files if path in opened]:
        yield finding("pod-file-read", f"The source pod read {_some(own)}.")
