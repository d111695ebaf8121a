"""kubectl warmpod doctor."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import msgspec

from warmpod.api.errors import WarmpodError, first_few, printable
from warmpod.cli import doctor, output
from warmpod.cli.commands import Commands
from warmpod.cli.kubectl.client import AT_ONCE, Client, lines
from warmpod.installer.doctor.findings import CheckResult, Verdict
from warmpod.kube.objects import ADMIN_NAMESPACE, Action, Order


def register(commands: Commands) -> None:
    about = f"check nodes, with a real capture and restore; it needs rights in {ADMIN_NAMESPACE}"
    command = commands.add("doctor", examine, about, "gpu-node-1")
    about = "a node (default: the ready ones with the label warmpod.io/install=true, or else all)"
    command.add_argument("nodes", metavar="NODE", nargs="*", help=about)
    command.set_defaults(namespace=ADMIN_NAMESPACE)


def ready(client: Client) -> list[str]:
    """Those that should be running warmpod."""
    labelled = client.get("/api/v1/nodes?labelSelector=warmpod.io/install=true")["items"]
    found = []
    for node in labelled or client.get("/api/v1/nodes")["items"]:
        conditions = node["status"].get("conditions", [])
        if any((each["type"], each["status"]) == ("Ready", "True") for each in conditions):
            found.append(node["metadata"]["name"])
    if not found:
        raise WarmpodError("No node is ready", "Name one that runs warmpod.")
    return found


def examine(client: Client, arguments: argparse.Namespace) -> None:
    names = [name.strip().removeprefix("node/") for name in arguments.nodes] or ready(client)
    with output.progress("Checking"), ThreadPoolExecutor(AT_ONCE) as threads:
        found = dict(zip(names, threads.map(lambda n: _checks(client, n), names), strict=True))
    if arguments.json:
        output.json([{"node": name, "checks": checks} for name, checks in found.items()])
    else:
        for name, checks in found.items():
            print(f"Node {printable(name)}:")
            doctor.show(checks)
    if failed := [printable(name) for name, checks in found.items() if doctor.failures(checks)]:
        raise WarmpodError(f"A check failed on {first_few(failed, 5)}")


def _checks(client: Client, node: str) -> list[CheckResult]:
    """A node that does not answer hides no other."""
    try:
        fields, _ = client.ask(ADMIN_NAMESPACE, Order(node, Action.DOCTOR))
    except WarmpodError as error:
        return [CheckResult("proxy", Verdict.FAIL, str(error))]
    return [
        msgspec.structs.replace(
            found, detail=lines(found.detail), fix=found.fix and lines(found.fix)
        )
        for found in msgspec.convert(fields, list[CheckResult])
    ]
