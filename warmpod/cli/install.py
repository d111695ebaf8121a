"""warmpod install, uninstall, reconcile and untaint. The installer loads gRPC, so it comes late."""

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
    from warmpod.installer.proposal import InstallOptions


def register(commands: Commands) -> None:
    summary = "put warmpod between this node's kubelet and containerd"
    on = commands.add("install", install, summary, "--dry-run", reports=False)
    on.add_argument("--with-config", metavar="FILE", help="make this the node's config")
    on.add_argument("--with-key", metavar="FILE", help="make this the node's cluster key")
    on.add_argument("--skip-checks", action="store_true", help="even if nothing could be captured")
    about = "make this folder's files the credentials for the shared store"
    on.add_argument("--with-credentials", metavar="DIR", help=about)
    about = "set one config key; may be repeated"
    on.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help=about)
    about = "for a node image: start and check nothing, and set the node up when it boots"
    on.add_argument("--offline", action="store_true", help=about)
    on.set_defaults(load=lambda arguments: config.load(arguments.with_config or arguments.config))
    summary = "put warmpod's settings back into configs that were rewritten"
    again = commands.add("reconcile", reconcile, summary, "--dry-run", reports=False)
    again.add_argument("--files-only", action="store_true", help="restart no service")
    again.set_defaults(load=lambda _: Settings())
    summary = "remove a startup taint from this node"
    taint = commands.add("untaint", untaint, summary, "KEY --token-file FILE", reports=False)
    taint.add_argument("key", metavar="KEY", help="the taint's key")
    about = "the token of a service account that may patch the node"
    taint.add_argument("--token-file", metavar="FILE", required=True, help=about)
    summary = "give the node its own files back; pods run on"
    off = commands.add("uninstall", uninstall, summary, "--dry-run", reports=False)
    off.set_defaults(load=lambda _: Settings())
    for command in (on, off, again):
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
        text = _with_values(edits.read(arguments.with_config or path), arguments.set)
        settings = config.parse(text or b"", printable(arguments.with_config or path))
        secrets = _files_in(arguments.with_credentials) if arguments.with_credentials else None
        request = proposal.InstallOptions(path, text, settings, key, secrets, arguments.offline)
        if arguments.offline:
            return _install_offline(request, arguments.dry_run)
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


def _with_values(text: bytes | None, assignments: list[str]) -> bytes | None:
    if not assignments:
        return text
    import tomlkit

    document = tomlkit.parse(config.text_of(text or b""))
    for key, _, value in (assignment.partition("=") for assignment in assignments):
        section, _, name = key.strip().rpartition(".")
        (document.setdefault(section, {}) if section else document)[name] = value
    return tomlkit.dumps(document).encode()


def _files_in(folder: str) -> dict[str, bytes]:
    """A mounted Secret also has entries that begin with two dots."""
    found = (entry for entry in os.scandir(folder) if entry.is_file())
    return {entry.name: atomicfile.read_bytes(entry.path) for entry in found}


def _install_offline(request: "InstallOptions", is_dry_run: bool) -> None:
    from warmpod.installer import layout, proposal, record, rollout

    if (earlier := record.load()) and any(
        file.role in (file.role.CONTAINERD, file.role.KUBELET) for file in earlier.files.values()
    ):
        raise WarmpodError("This node is set up already", "Leave out --offline.")
    wanted = proposal.to_install(request, layout.UNKNOWN, True, earlier)
    if is_dry_run:
        return _preview(wanted.edits)
    rollout.install_offline(wanted)
    return _say(*_summary(wanted.edits), "warmpod will set this node up when it next boots.")


def reconcile(_: Settings, arguments: argparse.Namespace) -> None:
    from warmpod.installer import reconcile, record, rollout

    doctor.require_root()
    if (earlier := record.load()) is None:
        raise WarmpodError("warmpod is not installed on this node", "Run `warmpod install`.")
    if arguments.dry_run:
        return _preview(reconcile.drift(earlier).wanted.edits)
    # An install's own restarts and edits start this command too.
    with suppress(rollout.Busy), rollout.exclusive():
        if arguments.files_only:
            mended = list(filter(None, [reconcile.write_files(earlier)]))
        else:
            mended = reconcile.run(_step, arguments.timeout)
        _say(*(f"Mended drift in {what}." for what in mended))
    return None


def untaint(settings: Settings, arguments: argparse.Namespace) -> None:
    from warmpod.installer import taint

    if taint.remove(settings, arguments.key, atomicfile.read_text(arguments.token_file).strip()):
        _say(f"Removed the taint {printable(arguments.key)}.")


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
