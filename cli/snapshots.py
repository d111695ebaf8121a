"""warmpod ls, inspect and rm."""

import argparse
import os
import time
from contextlib import suppress
from typing import Any

from cli import output
from warmpod import backoff
from warmpod.errors import printable
from warmpod.settings import Settings
from warmpod.snapshot import Manifest, Snapshot
from warmpod.store import Store
from warmpod.units import format_duration, format_size


def show_all(settings: Settings, arguments: argparse.Namespace) -> None:
    found = Store(settings.store_dir).find(arguments.namespace)
    if arguments.json:
        output.json([_summary(snapshot) for snapshot in found])
    elif not found:
        print("No snapshots. One is captured when a pod with warmpod.io/snapshot: auto gets ready.")
    else:
        rows = (
            (s.id, s.namespace, s.container, s.state.value, format_size(_size(s)), _age(s))
            for s in found
        )
        output.table(rows, ("ID", "NAMESPACE", "CONTAINER", "STATE", "SIZE", "AGE"))


def show(settings: Settings, arguments: argparse.Namespace) -> None:
    snapshot = Store(settings.store_dir).get(arguments.id)
    manifest = snapshot.manifest
    if arguments.json:
        output.json(_summary(snapshot) | (_details(manifest) if manifest else {}))
        return
    state = ": ".join(filter(None, (snapshot.state.value, snapshot.problem)))
    rows = [("Id", snapshot.id), ("State", state), ("Namespace", snapshot.namespace)]
    rows += [("Container", snapshot.container), ("Size", format_size(_size(snapshot)))]
    output.table([*rows, ("Path", snapshot.layout.path), *(_facts(manifest) if manifest else [])])
    if not manifest:
        return
    print("\nWhat replicas share or lose:")
    findings = [(item.kind, f"{item.what}\n{item.advice}") for item in manifest.audit]
    output.table(findings or [("Nothing found.", "")])
    print("\nKey:")
    output.table(
        [(printable(name), printable(value)) for name, value in manifest.key.items()], whole=0
    )


def remove(settings: Settings, arguments: argparse.Namespace) -> None:
    store = Store(settings.store_dir)
    # All are looked up first, so that a mistyped id removes nothing.
    for snapshot in {found.id: found for found in map(store.get, arguments.ids)}.values():
        store.remove(snapshot)
        # Whoever removes a snapshot wants the next pod to be captured afresh.
        backoff.clear(os.path.dirname(snapshot.layout.path))
        print(f"Removed {snapshot.id}")


def _summary(snapshot: Snapshot) -> dict[str, Any]:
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
    }


def _details(manifest: Manifest) -> dict[str, Any]:
    names = (
        "format",
        "donor",
        "cold_start_seconds",
        "pause_seconds",
        "key",
        "host",
        "gpu",
        "engine",
        "audit",
    )
    return {name: getattr(manifest, name) for name in names}


def _facts(manifest: Manifest) -> list[tuple[str, str]]:
    host, gpu = manifest.host, manifest.gpu
    on_gpus = f"{', '.join(host.gpu_models)}, driver {host.driver}, {format_size(gpu.memory)}"
    return [
        ("Image", printable(manifest.image)),
        ("Captured", f"{output.timestamp(manifest.created)} from pod {printable(manifest.donor)}"),
        ("Cold start", format_duration(manifest.cold_start_seconds)),
        ("Pause", format_duration(manifest.pause_seconds)),
        ("Host", f"{host.architecture}, kernel {host.kernel}, CRIU {host.criu}"),
        ("GPU", on_gpus if gpu.gpus else "none"),
        ("Engine", str(manifest.engine or "none recognised")),
    ]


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
