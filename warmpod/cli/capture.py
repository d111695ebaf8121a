"""warmpod capture."""

import argparse
import re
import sys
from typing import Any

import msgspec

from warmpod.api import admin
from warmpod.api.errors import WarmpodError, quoted
from warmpod.api.events import Event, Outcome
from warmpod.api.settings import Settings
from warmpod.cli import output
from warmpod.cli.commands import Commands, add_scope, pod_of
from warmpod.cli.snapshots import summary
from warmpod.snapshot.ondisk import Snapshot
from warmpod.store.local import Store

_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,62}")
_LIKE_AN_ID = re.compile(r"[0-9a-f]{1,12}")
_WARNING = (
    "This snapshot may hold request data, and so may every pod that is restored from it."
    " Only a pod that names it will use it:"
)


def register(commands: Commands) -> None:
    about = "take a snapshot of a running pod; it may hold request data"
    command = commands.add("capture", run, about, "prod/llm-7d4b --name tuned")
    command.add_argument("pod", metavar="NAMESPACE/POD", help="the pod")
    add_scope(command, "n")
    command.add_argument("-c", "--container", default="", help="needed if it has several")
    command.add_argument("--name", default="", help="what warmpod.io/from can call it")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    with output.progress("Capturing"):
        outcome, found = take(settings, pod_of(arguments), arguments.container, arguments.name)
    if arguments.json:
        output.json(summary(found))
    else:
        print(outcome.message())
    print(advice(found), file=sys.stderr if arguments.json else sys.stdout)


def advice(found: Snapshot) -> str:
    return f"{_WARNING}\n  warmpod.io/from: {(found.manifest and found.manifest.name) or found.id}"


def take(settings: Settings, pod: str, container: str, given: str) -> tuple[Outcome, Snapshot]:
    name = given.strip().lower()
    if name and (not _NAME.fullmatch(name) or _LIKE_AN_ID.fullmatch(name)):
        raise WarmpodError(
            f"{quoted(given)} cannot be a name",
            "Use up to 63 letters, digits, dots and hyphens, and not only hexadecimal digits.",
        )
    outcome = _ask(settings, admin.CaptureRequest(pod, container, name))
    if outcome.event is not Event.CAPTURED or not outcome.snapshot:
        raise WarmpodError(outcome.message().rstrip("."))
    return outcome, Store(settings.store_dir).get(outcome.snapshot)


def _ask(settings: Settings, asked: admin.CaptureRequest) -> Outcome:
    # Imported here: no other command should wait for gRPC to load.
    import grpc

    with grpc.insecure_channel(f"unix:{settings.listen}") as channel:
        call: Any = channel.unary_unary(admin.METHOD)
        try:
            reply: bytes = call(msgspec.json.encode(asked))
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                raise WarmpodError(str(error.details()).rstrip(".")) from None
            raise WarmpodError(
                f"`warmpod serve` did not answer on {settings.listen} ({error.code().name})",
                "Run this as root, and check that the service runs this release.",
            ) from None
    return msgspec.json.decode(reply, type=Outcome)
