"""The `warmpod` command line."""

import argparse
import importlib
import sys

from warmpod.api import config
from warmpod.cli.commands import ABOUT_CONFIG, Commands, reporting_errors

# Each has register(commands). This is the order of --help.
_MODULES = (
    "check",
    "install",
    "doctor",
    "serve",
    "snapshots",
    "explain",
    "capture",
    "sleep",
    "transfer",
    "promote",
    "maintenance",
    "keys",
    "forecast",
    "completion",
)


def parser(modules: tuple[str, ...] = _MODULES) -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="warmpod",
        description="Start Kubernetes model servers from snapshots of their CPU and GPU memory.",
        epilog="example: warmpod explain prod/llm-7d4b",
    )
    top.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    top.add_argument("--config", metavar="FILE", help=ABOUT_CONFIG)
    # A command that must work in spite of a wrong config file has a `load` of its own.
    top.set_defaults(load=lambda arguments: config.load(arguments.config), top=top)
    commands = Commands(top)
    for name in modules:
        importlib.import_module(f"warmpod.cli.{name}").register(commands)
    return top


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        print(f"warmpod {metadata.version('warmpod')}")
        parser.exit()


def main() -> None:
    # The kubelet waits for a restarted proxy, which should not load what other commands need.
    arguments = parser(("serve",) if sys.argv[1:2] == ["serve"] else _MODULES).parse_args()
    with reporting_errors("warmpod"):
        settings = arguments.load(arguments)
        arguments.run(settings, arguments)
