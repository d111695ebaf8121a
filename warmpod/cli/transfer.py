"""warmpod export, import, push and pull."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial

from warmpod.api import address
from warmpod.api.address import ImageRef
from warmpod.api.errors import WarmpodError, printable, quoted
from warmpod.api.settings import Settings
from warmpod.api.units import format_size
from warmpod.cli import output
from warmpod.cli.commands import ABOUT_ID, Commands
from warmpod.cli.snapshots import summary
from warmpod.snapshot.ondisk import Snapshot
from warmpod.store.local import Store
from warmpod.transfer import crypto, export, images, pull
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.shared import SharedStore

_EXAMPLE = "registry.example/llm-snapshots:v1"
_ABOUT_PLAIN = "do not encrypt it: whoever has it can read the secrets in it"


def register(commands: Commands) -> None:
    command = commands.add("export", write_file, "write a snapshot to a file", "3f9a1c llm.tar")
    command.add_argument("id", metavar="ID", help=ABOUT_ID)
    command.add_argument("file", metavar="FILE", help="the file to write")
    command.add_argument("--plain", action="store_true", help=_ABOUT_PLAIN)
    command.add_argument("--force", action="store_true", help="replace FILE if it exists")

    command = commands.add("import", read_file, "read a snapshot from an export", "llm.tar")
    command.add_argument("file", metavar="FILE", help="a file from `warmpod export`")

    about = "send a snapshot to a registry, or to the shared store"
    command = commands.add("push", push, about, f"3f9a1c {_EXAMPLE}")
    command.add_argument("id", metavar="ID", help=ABOUT_ID)
    command.add_argument("image", metavar="IMAGE", nargs="?", help="default: the shared store")
    command.add_argument("--plain", action="store_true", help=_ABOUT_PLAIN)

    about = "fetch snapshots before a pod needs them"
    command = commands.add("pull", pull_command, about, _EXAMPLE)
    about = "an image, or an id or name in the shared store (default: all of the namespace's)"
    command.add_argument("source", metavar="IMAGE|ID", nargs="?", help=about)
    command.add_argument("-n", "--namespace", default="", help="where a name is looked up")


def write_file(settings: Settings, arguments: argparse.Namespace) -> None:
    found, path = Store(settings.store_dir).get(arguments.id), arguments.file
    if os.path.lexists(path) and not os.path.isfile(path):
        raise WarmpodError(f"{quoted(path)} is not a file", "Give the name of a file to write.")
    if os.path.exists(path) and os.path.getsize(path) and not arguments.force:
        raise WarmpodError(f"{quoted(path)} exists", "Give another name, or --force.")
    key, encrypt = _key(settings), settings.security.encrypt and not arguments.plain
    with output.progress("Exporting", has_bar=True) as advance:
        sent = export.write(found, os.path.realpath(path), key, encrypt, advance)
    _report_sent(arguments, sent, path, key)


def read_file(settings: Settings, arguments: argparse.Namespace) -> None:
    with export.opened(arguments.file) as archive:
        artifact = archive.artifact(crypto.load(settings.security.key_file))
        found = _fetched(artifact, partial(pull.run, settings, archive))
    if arguments.json:
        output.json(summary(found))
    else:
        _report_here(found)


def push(settings: Settings, arguments: argparse.Namespace) -> None:
    found = Store(settings.store_dir).get(arguments.id)
    if arguments.plain:
        settings = settings.changed(security_encrypt=False)
    if arguments.image is None:
        shared = SharedStore(settings)
        target, key, publish = str(shared.remote), shared.keys[0], partial(shared.publish, found)
    elif ":" in (image := image_of(arguments.image)).version:
        raise WarmpodError("A digest is not known before a push", "Give the image a tag.")
    else:
        target, key = str(image), _key(settings)
        publish = partial(images.publish, settings, found, image, key)
    with output.progress("Pushing", has_bar=True) as advance:
        sent = publish(advance)
    _report_sent(arguments, sent, target, key)


def pull_command(settings: Settings, arguments: argparse.Namespace) -> None:
    if arguments.source is None and not arguments.namespace:
        raise WarmpodError("There is nothing to pull", "Give an image, an id, or --namespace.")
    if arguments.source and address.is_image(arguments.source):
        image = image_of(arguments.source)
        source, artifact = images.look_up(settings, image, manual=True)
        found = [_fetched(artifact, partial(pull.run, settings, source, image=str(image)))]
    else:
        shared = SharedStore(settings)
        if arguments.source is None:
            artifacts = all_of(shared, arguments.namespace)
        else:
            artifacts = [shared.get(arguments.source, arguments.namespace or "default")]
        found = [_fetched(artifact, shared.fetch) for artifact in artifacts]
    if arguments.json:
        output.json(list(map(summary, found)))
        return
    for snapshot in found:
        _report_here(snapshot)


def all_of(shared: SharedStore, namespace: str) -> list[Artifact]:
    valid = (found for _, found in shared.descriptors() if isinstance(found, Artifact))
    machine = os.uname()
    artifacts = [
        found
        for found in valid
        if found.manifest.namespace == namespace
        if (found.manifest.host.architecture, found.manifest.host.kernel)
        == (machine.machine, machine.release)
        # A new node may pull before it has joined its cluster.
        if shared.is_ours(found.manifest) or not shared.cluster
    ]
    if not artifacts:
        raise WarmpodError(
            f"{shared.remote} has no snapshot of namespace {quoted(namespace)} for this kernel",
            "`warmpod ls --shared` lists those that it has.",
        )
    return artifacts


def _fetched(artifact: Artifact, fetch: Callable[..., Snapshot]) -> Snapshot:
    with output.progress("Fetching", has_bar=True) as advance:
        found = fetch(artifact, advance, manual=True)
    if not artifact.is_authentic:
        _note(f"No key of this node authenticates {artifact}. It is taken on your word.")
    if not artifact.manifest.portable_key:
        _note(f"An older release captured {artifact}, so it fits only its source pod's node.")
    return found


def _key(settings: Settings) -> crypto.EncryptionKey:
    path = settings.security.key_file
    # With a shared store, a key of this node's own would cut it off from the others.
    if not crypto.load(path) and not settings.store.shared:
        crypto.save(path, [crypto.new()])
        _note(f"Made a cluster key in {printable(path)}. Copy that file to the other nodes.")
    return crypto.require(path)[0]


def image_of(text: str) -> ImageRef:
    try:
        return address.image(text)
    except ValueError:
        raise WarmpodError(
            f"{quoted(text)} is not an image reference",
            f"Name the registry, and use lower case, as in {_EXAMPLE}.",
        ) from None


def _report_sent(
    arguments: argparse.Namespace, sent: Artifact, target: str, key: crypto.EncryptionKey
) -> None:
    is_encrypted = bool(sent.descriptor.data_key)
    if arguments.json:
        fields = {"id": sent.descriptor.id, "to": printable(target, 4096), "bytes": sent.size}
        output.json(fields | {"key": key.id, "encrypted": is_encrypted})
        return
    how = "encrypted" if is_encrypted else "NOT encrypted, only authenticated,"
    print(
        f"Wrote {sent} ({format_size(sent.size)}) to {printable(target)}, {how} with key {key.id}"
    )


def _report_here(found: Snapshot) -> None:
    print(f"Snapshot {found.id} of {found.namespace}/{found.container} is on this node")


def _note(text: str) -> None:
    print(f"warmpod: {text}", file=sys.stderr)
