"""The arguments that both `promote` commands take."""

import argparse

from warmpod.api import address
from warmpod.api.errors import WarmpodError, quoted
from warmpod.cli.commands import ABOUT_ID, Commands, Run, add_scope


def add(commands: Commands, run: Run) -> argparse.ArgumentParser:
    about = "give a snapshot to another namespace or cluster, so that its first pod restores"
    command = commands.add("promote", run, about, "3f9a1c --to-namespace prod")
    about = f"{ABOUT_ID}; or an image that another cluster has promoted"
    command.add_argument("source", metavar="ID|IMAGE", type=str.strip, help=about)
    add_scope(command, "n")
    command.add_argument(
        "--to-namespace", metavar="NAMESPACE", type=str.strip, required=True, help="the target"
    )
    about = "the account that the target's pods have, if it has another name there"
    command.add_argument("--service-account", metavar="NAME", default="", help=about)
    command.add_argument("--image", default="", help="sign it and push it, for another cluster")
    reader = command.add_mutually_exclusive_group()
    about = "encrypt the image for this key, which `warmpod key public` prints in that cluster"
    reader.add_argument("--recipient", metavar="KEY", default="", type=str.strip, help=about)
    about = "do not encrypt the image: whoever has it can read the secrets in it"
    reader.add_argument("--plain", action="store_true", help=about)
    return command


def check(arguments: argparse.Namespace) -> None:
    if not arguments.to_namespace:
        raise WarmpodError("--to-namespace is empty", "Name the target.")
    if bool(arguments.image) != bool(arguments.recipient or arguments.plain):
        raise WarmpodError(
            "--image goes with either --recipient or --plain",
            "`warmpod key public` prints the recipient in the target cluster.",
        )
    if arguments.image and (address.is_image(arguments.source) or arguments.service_account):
        raise WarmpodError("With --image, give a snapshot's id and no --service-account")


def recipient(text: str) -> str:
    try:
        return text and address.public_key(text)
    except ValueError:
        raise WarmpodError(
            f"{quoted(text)} is not a public key", "`warmpod key public` prints one."
        ) from None
