"""The `kubectl warmpod` command line."""

import argparse

from warmpod.api.errors import WarmpodError, printable
from warmpod.cli.commands import Commands, reporting_errors
from warmpod.cli.kubectl import nodes, pods, promote, snapshots
from warmpod.cli.kubectl.client import Client
from warmpod.kube.api import ApiError

# These go to kubectl unchanged.
_PASSED = ("kubeconfig", "context", "cluster", "user", "as", "as-group", "token", "request-timeout")


class _Commands(Commands):
    def add_common(self, command: argparse.ArgumentParser) -> None:
        for name in _PASSED:
            command.add_argument(
                f"--{name}",
                action="append",
                dest="flags",
                default=[],
                type=f"--{name}={{}}".format,
                help=argparse.SUPPRESS,
            )


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="kubectl warmpod",
        description="See and manage warmpod's snapshots, with your own rights in the cluster.",
        epilog=f"Each command also takes kubectl's {', '.join(f'--{name}' for name in _PASSED)}.",
    )
    commands = _Commands(top)
    for module in (snapshots, pods, promote, nodes):
        module.register(commands)
    return top


def main() -> None:
    arguments = parser().parse_args()
    with reporting_errors("kubectl warmpod"):
        try:
            arguments.run(Client(arguments.flags, arguments.namespace), arguments)
        except ApiError as error:
            raise WarmpodError(printable(str(error), 1000).rstrip(".")) from None
