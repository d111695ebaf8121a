"""warmpod key."""

import argparse

from warmpod.api.errors import WarmpodError, printable, quoted
from warmpod.api.settings import Settings
from warmpod.cli import output
from warmpod.cli.commands import Commands
from warmpod.transfer import crypto
from warmpod.transfer.crypto import Key


def register(commands: Commands) -> None:
    command = commands.add("key", run, "list, add or retire the cluster's keys", "new")
    about = "new: seal with a fresh key from now on; retire: stop opening what a key sealed"
    command.add_argument(
        "action", choices=("ls", "new", "retire"), nargs="?", default="ls", help=about
    )
    command.add_argument("id", metavar="KEY", nargs="?", help="the key to retire")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    path = settings.security.key_file
    ring = crypto.load(path)
    if (arguments.id is None) == (arguments.action == "retire"):
        raise WarmpodError("Only retire takes a key, and it needs one", "See: warmpod key --help")
    if arguments.action != "ls":
        ring = _with_new(ring) if arguments.action == "new" else _without(ring, arguments.id)
        crypto.save(path, ring)
    if arguments.json:
        output.json([{"id": key.id, "seals": key is ring[0]} for key in ring])
    elif not ring:
        print("No cluster key. `warmpod key new` makes one.")
    else:
        uses = ((key.id, "seals and opens" if key is ring[0] else "opens") for key in ring)
        output.table(uses, ("KEY", "USE"))
        if arguments.action != "ls":
            print(f"\nCopy {printable(path)} to every node. No restart is needed.")


def _with_new(ring: list[Key]) -> list[Key]:
    if len(ring) >= crypto.MAX_KEYS:
        raise WarmpodError(f"There are {crypto.MAX_KEYS} keys already", "Retire an old one first.")
    return [crypto.new(), *ring]


def _without(ring: list[Key], unwanted: str) -> list[Key]:
    kept = [key for key in ring if key.id != unwanted.strip().lower()]
    if len(kept) == len(ring):
        raise WarmpodError(f"There is no key {quoted(unwanted)}", "`warmpod key ls` lists them.")
    if kept[:1] != ring[:1]:
        raise WarmpodError(
            f"Key {ring[0].id} is the one that seals", "Run `warmpod key new` first."
        )
    return kept
