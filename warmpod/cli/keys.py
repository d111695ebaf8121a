"""warmpod key."""

import argparse

from warmpod.api.errors import WarmpodError, printable, quoted
from warmpod.api.settings import Settings
from warmpod.cli import output
from warmpod.cli.commands import Commands
from warmpod.transfer import crypto, signing
from warmpod.transfer.crypto import EncryptionKey


def register(commands: Commands) -> None:
    command = commands.add("key", run, "list, add or retire the cluster's keys", "new")
    about = "new: encrypt and authenticate with a new key from now on; retire: stop trusting a key"
    about += "; public: print what another cluster needs to exchange promotions with this one"
    command.add_argument(
        "action", choices=("ls", "new", "retire", "public"), nargs="?", default="ls", help=about
    )
    command.add_argument("id", metavar="KEY", nargs="?", help="the key to retire")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    path = settings.security.key_file
    keys = crypto.load(path)
    if (arguments.id is None) == (arguments.action == "retire"):
        raise WarmpodError("Only retire takes a key, and it needs one", "See: warmpod key --help")
    if arguments.action == "public":
        public = signing.public_key(key := crypto.require(path)[0])
        output.json({"id": key.id, "public": public}) if arguments.json else print(public)
        return
    if arguments.action != "ls":
        keys = _with_new(keys) if arguments.action == "new" else _without(keys, arguments.id)
        crypto.save(path, keys)
    if arguments.json:
        output.json([{"id": key.id, "seals": key is keys[0]} for key in keys])
    elif not keys:
        print("No cluster key. `warmpod key new` makes one.")
    else:
        uses = ((key.id, "seals and opens" if key is keys[0] else "opens") for key in keys)
        output.table(uses, ("KEY", "USE"))
        if arguments.action != "ls":
            print(f"\nCopy {printable(path)} to every node. No restart is needed.")


def _with_new(keys: list[EncryptionKey]) -> list[EncryptionKey]:
    if len(keys) >= crypto.MAX_KEYS:
        raise WarmpodError(f"There are {crypto.MAX_KEYS} keys already", "Retire an old one first.")
    return [crypto.new(), *keys]


def _without(keys: list[EncryptionKey], unwanted: str) -> list[EncryptionKey]:
    kept = [key for key in keys if key.id != unwanted.strip().lower()]
    if len(kept) == len(keys):
        raise WarmpodError(f"There is no key {quoted(unwanted)}", "`warmpod key ls` lists them.")
    if kept[:1] != keys[:1]:
        raise WarmpodError(
            f"Key {keys[0].id} is the one that seals", "Run `warmpod key new` first."
        )
    return kept
