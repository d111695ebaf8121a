"""warmpod completion."""

import argparse

from warmpod.api.settings import Settings
from warmpod.cli.commands import Commands


def register(commands: Commands) -> None:
    summary = "print a script that completes these commands in a shell"
    example = "bash >/etc/bash_completion.d/warmpod"
    command = commands.add("completion", show, summary, example, reports=False)
    command.add_argument("shell", choices=("bash", "zsh", "tcsh"), help="your shell")
    command.set_defaults(load=lambda _: Settings())


def show(_: Settings, arguments: argparse.Namespace) -> None:
    import shtab

    print(shtab.complete(arguments.top, arguments.shell))
