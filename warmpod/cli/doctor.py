"""warmpod doctor and status. The checks are imported late: they load gRPC."""

import argparse
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from warmpod.api.errors import WarmpodError
from warmpod.api.events import Event
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration, format_size
from warmpod.cli import output, workloads
from warmpod.cli.commands import Commands, add_scope
from warmpod.kube import selectors
from warmpod.store import usage

if TYPE_CHECKING:
    from warmpod.installer.doctor.findings import Check, CheckResult


def register(commands: Commands) -> None:
    commands.add("doctor", doctor, "check this node, with a real capture and restore", "--json")
    about = "show health, hit rate, time saved and disk use, and how each workload starts"
    add_scope(commands.add("status", status, about, "--json"), "nAl")


def require_root() -> None:
    if os.geteuid():
        raise WarmpodError("This needs root", "Run it with sudo.")


def examine(checks: Iterable["Check"]) -> list["CheckResult"]:
    findings = []
    for check in checks:
        with output.progress(f"Checking: {check.name}"):
            findings.append(check.run())
    return findings


def show(findings: Iterable["CheckResult"]) -> None:
    rows = (
        (item.verdict.value, item.check, item.detail + (f"\nFix: {item.fix}" if item.fix else ""))
        for item in findings
    )
    output.table(rows, whole=2)


def failures(findings: Iterable["CheckResult"]) -> list["CheckResult"]:
    return [item for item in findings if item.verdict is item.verdict.FAIL]


def _conclude(findings: list["CheckResult"]) -> None:
    sys.stdout.flush()
    if failed := failures(findings):
        raise WarmpodError(f"These checks failed: {', '.join(item.check for item in failed)}")


def doctor(settings: Settings, arguments: argparse.Namespace) -> None:
    from warmpod.installer.doctor import checklist

    require_root()
    findings = examine(checklist.everything(settings, arguments.config))
    if arguments.json:
        output.json(findings)
    else:
        show(findings)
    _conclude(findings)


def status(settings: Settings, arguments: argparse.Namespace) -> None:
    from warmpod.cri_proxy.status import counters, disk_use
    from warmpod.installer.doctor import checklist

    totals, use = counters.read_totals(settings), disk_use.measure(settings)
    matches = selectors.parse(arguments.selector)
    by_workload = usage.summaries(
        (namespace, starts)
        for namespace, starts in usage.read(settings).workloads
        if arguments.namespace in ("", namespace) and matches(starts.labels)
    )
    findings = examine(checklist.of_install(settings))
    restored, captured = totals.count(Event.RESTORED), totals.count(Event.CAPTURED)
    starts = restored + totals.count(Event.MISS) + totals.count(Event.FALLBACK)
    if arguments.json:
        output.json(
            {
                "healthy": not failures(findings),
                "checks": findings,
                "since": output.timestamp(totals.since),
                "starts": starts,
                "restored": restored,
                "hit_rate": restored / starts if starts else None,
                "saved_seconds": totals.saved_seconds,
                "captured": captured,
                "capture_seconds": totals.capture_seconds,
                "outcomes": [
                    {"event": event, "reason": reason or None, "count": count}
                    for event, reasons in totals.outcomes.items()
                    for reason, count in reasons.items()
                ],
                "disk": use,
                "workloads": by_workload,
            }
        )
        return _conclude(findings)

    def reasons(*events: Event) -> str:
        found = [item for event in events for item in totals.outcomes.get(event.value, {}).items()]
        ranked = sorted(found, key=lambda item: -item[1])
        return ", ".join(f"{count} {reason}" for reason, count in ranked) or "none"

    rate = f"{restored / starts:.0%}: {restored} of {starts} starts" if starts else "no starts yet"
    kept = ", ".join(f"{count} {state}" for state, count in use.snapshots.items() if count)
    room = f"{format_size(use.free_bytes)} free, of which {format_size(use.min_free_bytes)} is kept"
    show(findings)
    print()
    output.table(
        [
            ("Since", output.timestamp(totals.since)),
            ("Hit rate", rate),
            ("Time saved", format_duration(totals.saved_seconds)),
            ("Cold starts", reasons(Event.MISS, Event.FALLBACK)),
            ("Captures", f"{captured}, which took {format_duration(totals.capture_seconds)}"),
            ("Not captured", reasons(Event.NOT_CAPTURED)),
            ("Snapshots", kept or "none"),
            ("Disk", f"{format_size(use.bytes)} used; {room}"),
        ]
    )
    if by_workload:
        print()
        workloads.show(by_workload, arguments.wide)
    return _conclude(findings)
