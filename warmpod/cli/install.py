"""warmpod install and uninstall. The installer is imported late: it loads gRPC."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from warmpod.api import config
from warmpod.api.errors import WarmpodError, first_few, printable
from warmpod.api.settings import Settings
from warmpod.api.units import parse_duration
from warmpod.cli import doctor, output
from warmpod.cli.commands import Commands
from warmpod.linux import atomicfile

if TYPE_CHECKING:
    from warmpod.installer.edits import Edit


def register(commands: Commands) -> None:
    summary = "put warmpod between this node's kubelet and containerd"
    on = commands.add("install", install, summary, "--dry-run", reports=False)
    on.add_argument("--with-config", metavar="FILE", help="make this the node's config")
    on.add_argument("--with-key", metavar="FILE", help="make this the node's cluster key")
    on.add_argument("--skip-checks", action="store_true", help="even if nothing could be captured")
    on.set_defaults(load=lambda arguments: config.load(arguments.with_config or arguments.config))
    summary = "give the node its own files back; pods run on"
    off = commands.add("uninstall", uninstall, summary, "--dry-run", reports=False)
    off.set_defaults(load=lambda _: Settings())
    for command in (on, off):
        command.add_argument("--dry-run", action="store_true", help="only show the changes")
        about = "how long each service may take to be healthy again (default: 2m)"
        command.add_argument("--timeout", metavar="TIME", type=duration, default=120, help=about)


def duration(text: str) -> float:
    """argparse names this function in its error."""
    return parse_duration(text)


def install(settings: Settings, arguments: argparse.Namespace) -> None:
    from warmpod.installer import cri, edits, layout, proposal, record, rollout
    from warmpod.installer.doctor import checklist
    from warmpod.transfer import crypto

    doctor.require_root()
    with nullcontext() if arguments.dry_run else rollout.exclusive():
        path = os.path.abspath(arguments.config or config.DEFAULT_PATH)
        key = None
        if arguments.with_key:
            crypto.require(arguments.with_key)
            key = atomicfile.read_bytes(arguments.with_key)
        request = proposal.InstallOptions(
            path, edits.read(arguments.with_config or path), settings, key
        )
        node, earlier = layout.find(), record.load()
        version = cri.version(proposal.containerd_socket(node, settings, earlier))
        wanted = proposal.to_install(request, node, cri.numbers(version) >= (2, 0), earlier)
        _say(f"Found a {node.name} node with containerd {version}.", *wanted.notes)
        if any(map(rollout.needs_reload, wanted.edits)):
            _say("A unit changes, so systemd must reload. Drain any GPU pods that do not use CDI.")
        if arguments.dry_run:
            return _preview(wanted.edits)
        if not arguments.skip_checks:
            findings = doctor.examine(checklist.prerequisites(wanted.settings, node.search_path))
            doctor.show(findings)
            if doctor.failures(findings):
                raise WarmpodError(
                    "This node could capture nothing, so it was not changed",
                    "Mend what failed, or give --skip-checks.",
                )
        rollout.Install(wanted, earlier, _step, arguments.timeout).run()
    return _say(*_summary(wanted.edits), "warmpod is installed, and the node is healthy.")


def uninstall(_: Settings, arguments: argparse.Namespace) -> None:
    from warmpod.installer import proposal, record, rollout

    doctor.require_root()
    with nullcontext() if arguments.dry_run else rollout.exclusive():
        if (node := record.load()) is None:
            return _say("`warmpod install` has changed nothing on this node.")
        changes = proposal.to_uninstall(node)
        if arguments.dry_run:
            return _preview(changes)
        pods = rollout.uninstall(node, changes, _step, arguments.timeout)
    _say(*_summary(changes), "warmpod is uninstalled.")
    if not pods:
        return _say(f"Its snapshots are still in {node.state_dir}, which can be removed.")
    return _say(
        f"These pods were started through it, and run on: {first_few(pods, 20)}.",
        "Replace them before containerd next restarts: it could then not restart their containers.",
        f"Keep {node.state_dir} until they are gone: containerd reaches them through its wrappers.",
    )


def _preview(changes: list["Edit"]) -> None:
    _say(*(edit.diff() for edit in changes))
    _say("Nothing was changed." if changes else "No file needs to change.")


def _summary(changes: list["Edit"]) -> list[str]:
    lines = [f"{'Removed' if e.after is None else 'Wrote'} {printable(e.path)}" for e in changes]
    return lines or ["No file needed to change."]


@contextmanager
def _step(what: str) -> Iterator[None]:
    _say(what)
    with output.progress(""):
        yield


def _say(*lines: str) -> None:
    # The work must go on, or be taken back, even if the terminal is gone.
    with suppress(OSError):
        for line in lines:
            print(line, flush=True)
