"""warmpod gc, verify, pin and unpin."""

import argparse
import sys
import time
from typing import Any

from warmpod.api.errors import SnapshotError, WarmpodError, printable
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_size
from warmpod.cli import output
from warmpod.cli.commands import ABOUT_ID, ABOUT_IDS, Commands, add_scope
from warmpod.cli.snapshots import chosen
from warmpod.kube.api import Api, ApiError
from warmpod.snapshot.ondisk import Snapshot, SnapshotState
from warmpod.store import gc, local, retention
from warmpod.store.local import Store
from warmpod.transfer import resumable, shared_retention
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.shared import SharedStore


def register(commands: Commands) -> None:
    about = "remove the snapshots that have expired, do not fit, or belong to deleted namespaces"
    command = commands.add("gc", collect, about, "--dry-run")
    command.add_argument("--dry-run", action="store_true", help="only list them")
    command.add_argument("--shared", action="store_true", help="in the shared store instead")

    about = "read snapshots whole, and set aside those that are damaged"
    command = commands.add("verify", verify, about, "3f9a1c")
    command.add_argument("ids", metavar="ID", nargs="*", help=f"{ABOUT_ID} (default: all)")

    for name, run, about in (
        ("pin", pin, "keep snapshots on this node until they are removed by hand"),
        ("unpin", unpin, "let pinned snapshots be removed like any other"),
    ):
        command = commands.add(name, run, about, "3f9a1c", reports=False)
        command.add_argument("ids", metavar="ID", nargs="*", help=ABOUT_IDS)
        add_scope(command, "nl")


def collect(settings: Settings, arguments: argparse.Namespace) -> None:
    rows = _unwanted(settings, arguments.shared, arguments.dry_run)
    others = (_collect_shared if arguments.shared else _collect_own)(settings, arguments.dry_run)
    listed = {row["id"] for row in rows}
    rows += [row for row in others if row["id"] not in listed]
    if arguments.json:
        output.json(rows)
        return
    if rows:
        cells = (
            (row["id"], row["namespace"] or "", row["why"], format_size(row["bytes"]))
            for row in rows
        )
        output.table(cells, ("ID", "NAMESPACE", "WHY", "FREES"))
    verb = "Would free" if arguments.dry_run else "Freed"
    print(
        f"{verb} {format_size(sum(row['bytes'] for row in rows))}" if rows else "Nothing to remove"
    )


def _unwanted(settings: Settings, only_shared: bool, dry_run: bool) -> list[dict[str, Any]]:
    """Those of deleted namespaces and changed Secrets leave the shared store in either case."""
    rows: dict[str, dict[str, Any]] = {}
    if (api := Api(settings)).kubeconfig is None:
        return []
    try:
        judge = retention.Judge(api, reads_secrets=True)
        for gone in () if only_shared else retention.collect(settings, judge, dry_run):
            found = gone.snapshot
            rows[found.id] = _row(found.id, found.namespace, gone.why.value, gone.freed)
        if settings.store.shared:
            shared = SharedStore(settings)
            for held, why in shared_retention.enforce(settings, shared, judge, dry_run):
                rows.setdefault(held.id, _row(held.id, held.namespace, why.value, 0))
    except (ApiError, SnapshotError) as error:
        problem = f"the search for deleted namespaces did not finish: {printable(str(error))}"
        print(f"warmpod: warning: {problem}", file=sys.stderr)
    return list(rows.values())


def _collect_own(settings: Settings, dry_run: bool) -> list[dict[str, Any]]:
    if not dry_run:
        resumable.sweep(settings)
    return [
        _row(gone.snapshot.id, gone.snapshot.namespace, gone.why.value, gone.freed)
        for gone in gc.collect(settings, dry_run)
    ]


def _collect_shared(settings: Settings, dry_run: bool) -> list[dict[str, Any]]:
    """The store does not know when a snapshot was last used, so this goes by its age."""
    shared, life = SharedStore(settings), settings.store.expire_after
    rows = [_row(name, None, "abandoned upload", 0) for name in shared.sweep(dry_run)]
    for name, found in shared.descriptors():
        if not isinstance(found, Artifact) or found.manifest.is_on_demand:
            continue
        if life and found.manifest.created < time.time() - life and shared.is_ours(found.manifest):
            rows.append(_row(name, found.manifest.namespace, "expired", found.size))
            if not dry_run:
                shared.remove(name)
    return rows


def _row(name: str, namespace: str | None, why: str, size: int) -> dict[str, Any]:
    return {"id": name, "namespace": namespace, "why": why, "bytes": size}


def verify(settings: Settings, arguments: argparse.Namespace) -> None:
    own = Store(settings.store_dir)
    snapshots = list(map(own.get, arguments.ids)) or own.find()
    total = sum(found.manifest.size for found in snapshots if found.manifest)
    problems, done = {}, 0
    with output.progress("Verifying", has_bar=True) as advance:
        for found in snapshots:
            advance(done, total)
            problems[found.id] = _problem(found)
            done += found.manifest.size if found.manifest else 0
    if arguments.json:
        output.json([{"id": i, "ok": not p, "problem": p or None} for i, p in problems.items()])
    elif problems:
        output.table([(name, problem or "ok") for name, problem in problems.items()])
    else:
        print("No snapshots to verify")
    if failed := sum(map(bool, problems.values())):
        raise WarmpodError(
            f"{failed} of {len(problems)} could not be verified",
            "They will not be restored. `warmpod pull` or `warmpod import` replaces a damaged one.",
        )


def _problem(found: Snapshot) -> str:
    if found.state in (SnapshotState.DAMAGED, SnapshotState.NEWER):
        return found.problem
    try:
        with local.reading(found.layout):
            local.verify(found)
    except SnapshotError as failure:
        return "" if failure.reason is Reason.NO_SNAPSHOT else failure.detail
    return ""


def pin(settings: Settings, arguments: argparse.Namespace) -> None:
    for found in chosen(settings, arguments):
        local.pin(found, True)
        print(f"Pinned {found.id}")


def unpin(settings: Settings, arguments: argparse.Namespace) -> None:
    for found in chosen(settings, arguments):
        local.pin(found, False)
        print(f"Unpinned {found.id}")
