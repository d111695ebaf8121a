"""warmpod forecast: which snapshots an upgrade would cost."""

import argparse
import os
from contextlib import suppress
from enum import Enum

import msgspec

from warmpod.api.errors import SnapshotError, WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration, format_size
from warmpod.cli import output
from warmpod.cli.commands import Commands
from warmpod.cri_proxy.planning import node
from warmpod.gpu import support
from warmpod.gpu.client import Driver
from warmpod.snapshot.host import Host, misfits
from warmpod.snapshot.ondisk import SnapshotState
from warmpod.store.local import Store

# By field of Host.
Versions = dict[str, str]

_PARTS = {"driver": "nvidia-smi", "kernel": "uname -r", "criu": "criu --version"}


class Fate(Enum):
    STOPS = "stops-fitting"
    STAYS = "still-fits"
    RETURNS = "fits-again"
    UNFIT = "already-unfit"


class Row(msgspec.Struct, frozen=True):
    id: str
    namespace: str
    container: str
    fate: Fate
    why: list[str]
    bytes: int
    cold_start_seconds: float


def register(commands: Commands) -> None:
    summary = "list the snapshots that would stop fitting after an upgrade"
    command = commands.add("forecast", show, summary, "--driver 595.58.03 --criu 4.3")
    for part, source in _PARTS.items():
        about = f"the new version, in full, as `{source}` will print it"
        command.add_argument(f"--{part}", metavar="VERSION", type=str.strip, help=about)


def judge(source: Host, now: Versions, coming: Versions) -> tuple[Fate, list[str]]:
    """By the rule that a restore applies."""

    def against(versions: Versions) -> list[str]:
        # A container without a GPU does not see the driver.
        seen = {part: v for part, v in versions.items() if part != "driver" or source.driver}
        return misfits(source, msgspec.structs.replace(source, **seen))

    why = against(now | coming)
    if against(now):
        return (Fate.UNFIT if why else Fate.RETURNS), why
    return (Fate.STOPS if why else Fate.STAYS), why


def installed(settings: Settings) -> Versions:
    """What cannot be asked is left out, and so taken to be as it was at the capture."""
    now = {"kernel": os.uname().release}
    with suppress(SnapshotError):
        now["criu"] = node.host((), "").criu
    with suppress(SnapshotError), Driver(settings) as driver:
        now["driver"] = driver.inventory().driver
    return {part: version for part, version in now.items() if version}


def show(settings: Settings, arguments: argparse.Namespace) -> None:
    coming = {part: version for part in _PARTS if (version := getattr(arguments, part))}
    if not coming:
        raise WarmpodError("No upgrade was named", "Give --driver, --kernel or --criu.")
    now, rows = installed(settings), []
    for found in Store(settings.store_dir).find():
        if found.state is SnapshotState.READY and (manifest := found.manifest):
            verdict = judge(manifest.host, now, coming)
            cost = (manifest.size, manifest.cold_start_seconds)
            rows.append(Row(found.id, found.namespace, found.container, *verdict, *cost))
    if arguments.json:
        output.json(rows)
        return
    if lost := [row for row in rows if row.fate is Fate.STOPS]:
        lines = (
            (row.id, f"{row.namespace}/{row.container}", printable("; ".join(row.why)))
            for row in lost
        )
        output.table(lines, ("ID", "CONTAINER", "AFTER THE UPGRADE"))
    print(f"{len(lost)} of {len(rows)} snapshots would stop fitting.")
    if lost:
        seconds, size = sum(row.cold_start_seconds for row in lost), sum(r.bytes for r in lost)
        print(f"Replacing them takes {format_duration(seconds)} of cold starts", end="")
        print(f" and {format_size(size)} of disk.")
    if back := sum(row.fate is Fate.RETURNS for row in rows):
        print(f"{back} that do not fit today would fit again.")
    if "driver" in coming:
        try:
            support.require_driver(printable(coming["driver"]))
        except SnapshotError as failure:
            print(f"No GPU pod could be captured again: {failure.detail}.")
