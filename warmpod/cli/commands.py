"""How a module adds its commands to the command line."""

import argparse
from collections.abc import Callable

from warmpod.api import config
from warmpod.api.settings import Settings

Run = Callable[[Settings, argparse.Namespace], None]

ABOUT_CONFIG = f"the config file (default: {config.DEFAULT_PATH}, if it exists)"
ABOUT_ID = "a snapshot's id, the start of one, or its name"


class Commands:
    def __init__(self, top: argparse.ArgumentParser) -> None:
        self._parsers = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(
        self, name: str, run: Run, summary: str, example: str, *, reports: bool = True
    ) -> argparse.ArgumentParser:
        """Add a command. With `reports`, it takes --json."""
        epilog = f"example: warmpod {name} {example}".strip()
        command = self._parsers.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.add_argument(
            "--config", metavar="FILE", default=argparse.SUPPRESS, help=ABOUT_CONFIG
        )
        if reports:
            command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(run=run)
        return command
