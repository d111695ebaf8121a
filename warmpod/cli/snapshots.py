"""warmpod ls, inspect and rm."""

import argparse
import os
from contextlib import suppress
from typing import Any

from warmpod.api.errors import SnapshotError, WarmpodError, printable, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration, format_size
from warmpod.cli import output
from warmpod.cli.commands import ABOUT_ID, ABOUT_IDS, Commands, add_scope
from warmpod.kube import selectors
from warmpod.lifecycle.timings import Phases, described
from warmpod.linux import atomicfile
from warmpod.snapshot.manifest import Manifest, Memory
from warmpod.snapshot.ondisk import Layout, Snapshot, SnapshotState
from warmpod.store import backoff, index, usage
from warmpod.store.local import Store, newest_first
from warmpod.transfer.shared import SharedStore


def register(commands: Commands) -> None:
    listing = commands.add("ls", show_all, "list this node's snapshots", "-n prod --json")
    add_scope(listing, "nAl")
    listing.add_argument("--shared", action="store_true", help="those in the shared store instead")
    about = "show a snapshot, and what its restored pods share"
    commands.add("inspect", show, about, "3f9a1c").add_argument("id", metavar="ID", help=ABOUT_ID)
    about = "remove snapshots; running pods are not affected"
    removal = commands.add("rm", remove, about, "3f9a1c", reports=False)
    removal.add_argument("ids", metavar="ID", nargs="*", help=ABOUT_IDS)
    add_scope(removal, "nl")
    removal.add_argument("--shared", action="store_true", help="from the shared store instead")


def show_all(settings: Settings, arguments: argparse.Namespace) -> None:
    if arguments.shared:
        found = _in_shared_store(settings, arguments.namespace)
    else:
        found = Store(settings.store_dir).find(arguments.namespace)
    found, restores = _labelled(found, arguments.selector), usage.read(settings).restores
    if arguments.json:
        elsewhere = {"path": None} if arguments.shared else {}
        output.json([summary(s) | {"restores": restores.get(s.id, 0)} | elsewhere for s in found])
    elif not found:
        print("No snapshots. One is captured when a pod with warmpod.io/snapshot: auto gets ready.")
    else:
        wide = ("IMAGE", "LAST USE", "RESTORES") * arguments.wide
        heading = (
            "ID",
            "NAMESPACE",
            "CONTAINER",
            "STATE",
            "SIZE",
            "AGE",
            "WORKLOAD",
            *wide,
            "NOTE",
        )
        output.table((_row(s, restores.get(s.id, 0), arguments.wide) for s in found), heading)


def _row(s: Snapshot, restores: int, is_wide: bool) -> tuple[str, ...]:
    brief = index.listed(s)
    more = (brief.image, output.age(brief.last_used, "never"), str(restores)) * is_wide
    size, age = format_size(_size(s)), output.age(brief.created, "?")
    return s.id, s.namespace, s.container, s.state.value, size, age, brief.workload, *more, _note(s)


def _labelled(found: list[Snapshot], selector: str) -> list[Snapshot]:
    matches = selectors.parse(selector)
    return [s for s in found if matches(s.manifest.labels if s.manifest else {})]


def chosen(settings: Settings, arguments: argparse.Namespace) -> list[Snapshot]:
    """All are looked up first, so that a mistyped id changes nothing."""
    store, namespace = Store(settings.store_dir), arguments.namespace
    _require_choice(arguments)
    found = [store.get(word, namespace) for word in arguments.ids] or store.find(namespace)
    return list({s.id: s for s in _labelled(found, arguments.selector)}.values())


def _require_choice(arguments: argparse.Namespace) -> None:
    if not (arguments.ids or arguments.namespace or arguments.selector.strip()):
        arguments.top.error("give an ID, or -n or -l for all the snapshots that match")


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
    output.json(inspected(snapshot)) if arguments.json else show_details(snapshot)


def inspected(snapshot: Snapshot) -> dict[str, Any]:
    manifest = snapshot.manifest
    return summary(snapshot) | (_details(manifest, _last_restore(snapshot)) if manifest else {})


def show_details(snapshot: Snapshot) -> None:
    manifest, last = snapshot.manifest, _last_restore(snapshot)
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


def _last_restore(snapshot: Snapshot) -> Phases | None:
    return atomicfile.read_if_sound(snapshot.layout.last_restore, dict[str, float])


def remove(settings: Settings, arguments: argparse.Namespace) -> None:
    if arguments.shared:
        shared, ids = SharedStore(settings), _chosen_shared(settings, arguments)
        for name in ids:
            shared.remove(name)
            print(f"Removed {name} from {shared.remote}; the nodes keep their own copies")
    else:
        ids = []
        for snapshot in chosen(settings, arguments):
            discard(settings, snapshot)
            ids.append(snapshot.id)
            print(f"Removed {snapshot.id}")
    if not ids:
        print("No snapshot matches" + " in this cluster" * arguments.shared)


def discard(settings: Settings, snapshot: Snapshot) -> None:
    Store(settings.store_dir).remove(snapshot)
    # Whoever removes a snapshot wants the next pod to be captured afresh.
    backoff.clear(os.path.dirname(snapshot.layout.path))


def _chosen_shared(settings: Settings, arguments: argparse.Namespace) -> list[str]:
    """Matches only ids, so that a snapshot with an unreadable descriptor can be removed."""
    _require_choice(arguments)
    shared, named = SharedStore(settings), []
    for word in arguments.ids:
        if len(ids := shared.ids(word.strip().lower()) if word.strip() else []) != 1:
            raise WarmpodError(
                f"{shared.remote} has no one snapshot whose id starts with {quoted(word)}",
                "`warmpod ls --shared` lists them.",
            )
        named += ids
    if not (arguments.namespace or arguments.selector):
        return list(dict.fromkeys(named))
    found = _labelled(_in_shared_store(settings, arguments.namespace), arguments.selector)
    if named:
        return [s.id for s in found if s.id in named]
    ours = []
    for s in found:
        if s.manifest is None or shared.is_ours(s.manifest):
            ours.append(s.id)
        else:
            print(f"Kept {s.id}, of a cluster that this node is not in. To remove it, give its id.")
    return ours


def _note(snapshot: Snapshot) -> str:
    manifest = snapshot.manifest
    label = (
        manifest
        and manifest.is_on_demand
        and (manifest.name or ("save" if manifest.save else "on demand"))
    )
    source = manifest and manifest.promoted_from and f"from {printable(manifest.promoted_from)}"
    return ", ".join(filter(None, (label or "", source or "", "pinned" * snapshot.is_pinned)))


def summary(snapshot: Snapshot) -> dict[str, Any]:
    brief = index.listed(snapshot)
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
        "save": bool(snapshot.manifest and snapshot.manifest.save),
        "on_demand": bool(snapshot.manifest and snapshot.manifest.is_on_demand),
        "pinned": snapshot.is_pinned,
        "workload": brief.workload or None,
        "labels": brief.labels,
        "last_used": output.timestamp(brief.last_used) if brief.last_used else None,
        "promoted_from": (snapshot.manifest and snapshot.manifest.promoted_from) or None,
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
        "answer_check",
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
        (
            "Fetched from",
            printable(", ".join(manifest.fetched.peers)) if manifest.fetched else "nobody",
        ),
        ("Check", printable(manifest.answer_check or "none", 800)),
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
