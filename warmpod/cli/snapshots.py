"""warmpod ls, inspect and rm."""

import argparse
import os
import time
from contextlib import suppress
from typing import Any

from warmpod.api.errors import SnapshotError, WarmpodError, printable, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration, format_size
from warmpod.cli import output
from warmpod.cli.commands import ABOUT_ID, Commands
from warmpod.lifecycle.timings import Phases, described
from warmpod.linux import atomicfile
from warmpod.snapshot.manifest import Manifest, Memory
from warmpod.snapshot.ondisk import Layout, Snapshot, SnapshotState
from warmpod.store import backoff
from warmpod.store.local import Store, newest_first
from warmpod.transfer.shared import SharedStore


def register(commands: Commands) -> None:
    listing = commands.add("ls", show_all, "list this node's snapshots", "-n prod --json")
    listing.add_argument("-n", "--namespace", default="", help="only this namespace's")
    listing.add_argument("--shared", action="store_true", help="those in the shared store instead")
    about = "show a snapshot, and what its restored pods share"
    commands.add("inspect", show, about, "3f9a1c").add_argument("id", metavar="ID", help=ABOUT_ID)
    about = "remove snapshots; running pods are not affected"
    removal = commands.add("rm", remove, about, "3f9a1c", reports=False)
    removal.add_argument("ids", metavar="ID", nargs="+", help=ABOUT_ID)
    removal.add_argument("--shared", action="store_true", help="from the shared store instead")


def show_all(settings: Settings, arguments: argparse.Namespace) -> None:
    if arguments.shared:
        found = _in_shared_store(settings, arguments.namespace)
    else:
        found = Store(settings.store_dir).find(arguments.namespace)
    if arguments.json:
        elsewhere = {"path": None} if arguments.shared else {}
        output.json([summary(snapshot) | elsewhere for snapshot in found])
    elif not found:
        print("No snapshots. One is captured when a pod with warmpod.io/snapshot: auto gets ready.")
    else:
        heading = ("ID", "NAMESPACE", "CONTAINER", "STATE", "SIZE", "AGE", "NOTE")
        output.table(map(_row, found), heading)


def _row(s: Snapshot) -> tuple[str, ...]:
    return s.id, s.namespace, s.container, s.state.value, format_size(_size(s)), _age(s), _note(s)


def _in_shared_store(settings: Settings, namespace: str) -> list[Snapshot]:
    shared, found = SharedStore(settings), []
    for name, entry in shared.descriptors():
        # No folder of this node has that path.
        layout = Layout(f"{os.devnull}/{name}")
        if isinstance(entry, SnapshotError):
            is_newer = entry.reason is Reason.SNAPSHOT_UNUSABLE
            state = SnapshotState.NEWER if is_newer else SnapshotState.DAMAGED
            found.append(Snapshot(layout, "", "", state, problem=entry.detail))
        else:
            manifest, state = entry.manifest, SnapshotState.READY
            found.append(Snapshot(layout, manifest.namespace, manifest.container, state, manifest))
    return newest_first(s for s in found if namespace in ("", s.namespace))


def show(settings: Settings, arguments: argparse.Namespace) -> None:
    snapshot = Store(settings.store_dir).get(arguments.id)
    manifest = snapshot.manifest
    last = atomicfile.read_if_sound(snapshot.layout.last_restore, dict[str, float])
    if arguments.json:
        output.json(summary(snapshot) | (_details(manifest, last) if manifest else {}))
        return
    state = ": ".join(filter(None, (snapshot.state.value, snapshot.problem)))
    rows = [("Id", snapshot.id), ("State", state), ("Namespace", snapshot.namespace)]
    rows += [("Container", snapshot.container), ("Size", format_size(_size(snapshot)))]
    rows += [("Note", note)] if (note := _note(snapshot)) else []
    rows += [("Pulled as", image) for image in snapshot.images]
    output.table(
        [*rows, ("Path", snapshot.layout.path), *(_facts(manifest, last) if manifest else [])]
    )
    if not manifest:
        return
    print("\nWhat restored pods share or lose:")
    findings = [(item.kind, f"{item.what}\n{item.advice}") for item in manifest.audit]
    output.table(findings or [("Nothing found.", "")])
    print("\nKey:")
    output.table(
        [(printable(name), printable(value)) for name, value in manifest.key.items()], whole=0
    )


def remove(settings: Settings, arguments: argparse.Namespace) -> None:
    if arguments.shared:
        _remove_shared(SharedStore(settings), arguments.ids)
        return
    store = Store(settings.store_dir)
    # All are looked up first, so that a mistyped id removes nothing.
    for snapshot in {found.id: found for found in map(store.get, arguments.ids)}.values():
        store.remove(snapshot)
        # Whoever removes a snapshot wants the next pod to be captured afresh.
        backoff.clear(os.path.dirname(snapshot.layout.path))
        print(f"Removed {snapshot.id}")


def _remove_shared(shared: SharedStore, words: list[str]) -> None:
    """Matches only ids, so that a snapshot with an unreadable descriptor can be removed."""
    matches = {word: shared.ids(word.strip().lower()) if word.strip() else [] for word in words}
    for word, ids in matches.items():
        if len(ids) != 1:
            raise WarmpodError(
                f"{shared.remote} has no one snapshot whose id starts with {quoted(word)}",
                "`warmpod ls --shared` lists them.",
            )
    for name in dict.fromkeys(ids[0] for ids in matches.values()):
        shared.remove(name)
        print(f"Removed {name} from {shared.remote}; the nodes keep their own copies")


def _note(snapshot: Snapshot) -> str:
    manifest = snapshot.manifest
    label = manifest and manifest.is_on_demand and (manifest.name or "on demand")
    return ", ".join(filter(None, (label or "", "pinned" if snapshot.is_pinned else "")))


def summary(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "id": snapshot.id,
        "namespace": snapshot.namespace,
        "container": snapshot.container,
        "state": snapshot.state.value,
        "problem": snapshot.problem or None,
        "bytes": _size(snapshot),
        "path": snapshot.layout.path,
        "created": output.timestamp(snapshot.manifest.created) if snapshot.manifest else None,
        "image": snapshot.manifest.image if snapshot.manifest else None,
        "name": (snapshot.manifest and snapshot.manifest.name) or None,
        "on_demand": bool(snapshot.manifest and snapshot.manifest.is_on_demand),
        "pinned": snapshot.is_pinned,
    }


def _details(manifest: Manifest, last_restore: Phases | None) -> dict[str, Any]:
    names = (
        "format",
        "donor",
        "cold_start_seconds",
        "pause_seconds",
        "key",
        "host",
        "gpu",
        "engine",
        "memory",
        "audit",
    )
    phases = {"capture": manifest.phases, "last_restore": last_restore}
    return {name: getattr(manifest, name) for name in names} | {"phases": phases}


def _facts(manifest: Manifest, last_restore: Phases | None) -> list[tuple[str, str]]:
    host, gpu = manifest.host, manifest.gpu
    on_gpus = f"{', '.join(host.gpu_models)}, driver {host.driver}, {format_size(gpu.memory)}"
    return [
        ("Image", printable(manifest.image)),
        ("Captured", f"{output.timestamp(manifest.created)} from pod {printable(manifest.donor)}"),
        ("Cold start", format_duration(manifest.cold_start_seconds)),
        ("Pause", format_duration(manifest.pause_seconds)),
        ("Capture", described(manifest.phases) or "not timed"),
        ("Last restore", described(last_restore or {}) or "none yet"),
        ("Memory", _memory(manifest.memory)),
        ("Host", f"{host.architecture}, kernel {host.kernel}, CRIU {host.criu}"),
        ("GPU", on_gpus if gpu.gpus else "none"),
        ("Engine", str(manifest.engine or "none recognised")),
    ]


def _memory(memory: Memory) -> str:
    if not memory.loaded:
        return "all read by CRIU"
    saved = {
        "leaving out zeros": memory.zero,
        "sharing": memory.reused,
        "compression": memory.compressed,
    }
    savings = ", ".join(f"{format_size(size)} by {how}" for how, size in saved.items())
    return f"{format_size(memory.loaded)} loaded in parallel; saved {savings}"


def _size(snapshot: Snapshot) -> int:
    if snapshot.manifest:
        return snapshot.manifest.size
    total = 0
    for folder, _, names in os.walk(snapshot.layout.path):
        with suppress(FileNotFoundError):
            total += sum(os.lstat(os.path.join(folder, name)).st_size for name in names)
    return total


def _age(snapshot: Snapshot) -> str:
    if not snapshot.manifest:
        return "?"
    seconds = max(0, time.time() - snapshot.manifest.created)
    return f"{seconds:.0f} s" if seconds < 10 else format_duration(seconds)
