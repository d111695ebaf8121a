"""How a module adds its commands to the command line."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from warmpod.api import config
from warmpod.api.errors import WarmpodError, printable, quoted

# The first argument is the settings, or for `kubectl warmpod` its client.
Run = Callable[[Any, argparse.Namespace], None]

ABOUT_CONFIG = f"the config file (default: {config.DEFAULT_PATH}, if it exists)"
_FORMS = ("json", "wide")
ABOUT_ID = "a snapshot's id, the start of one, or its name"
ABOUT_IDS = f"{ABOUT_ID} (default: all that -n and -l match)"


class Commands:
    def __init__(self, top: argparse.ArgumentParser) -> None:
        self._parsers = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
        self._program = top.prog

    def add(
        self, name: str, run: Run, summary: str, example: str, *, reports: bool = True
    ) -> argparse.ArgumentParser:
        """Add a command. With `reports`, it takes --json and -o."""
        epilog = f"example: {self._program} {name} {example}".strip()
        command = self._parsers.add_parser(name, help=summary, description=summary, epilog=epilog)
        self.add_common(command)
        if reports:
            command.add_argument("--json", action="store_true", help="print JSON")
            about = "json, or wide for more columns"
            command.add_argument("-o", "--output", choices=_FORMS, action=_Output, help=about)
        command.set_defaults(run=run, namespace="", all_namespaces=False, selector="", wide=False)
        return command

    def add_common(self, command: argparse.ArgumentParser) -> None:
        command.add_argument(
            "--config", metavar="FILE", default=argparse.SUPPRESS, help=ABOUT_CONFIG
        )


class _Output(argparse.Action):
    def __call__(
        self, _: object, arguments: argparse.Namespace, form: Any, __: object = ""
    ) -> None:
        setattr(arguments, form, True)


def add_scope(command: argparse.ArgumentParser, flags: str) -> None:
    """`flags` has the letters of those that the command takes, of -n, -A and -l."""
    where = command.add_mutually_exclusive_group()
    where.add_argument("-n", "--namespace", default="", type=str.strip, help="in this namespace")
    if "A" in flags:
        where.add_argument("-A", "--all-namespaces", action="store_true", help="in all of them")
    if "l" in flags:
        about = "only for pods with these labels, such as app=llm"
        command.add_argument("-l", "--selector", default="", help=about)


def pod_of(arguments: argparse.Namespace) -> str:
    """NAMESPACE/POD."""
    name = str(arguments.pod).strip().removeprefix("pod/" * bool(arguments.namespace))
    namespace, _, pod = name.rpartition("/")
    if namespace and arguments.namespace not in ("", namespace):
        raise WarmpodError(f"{quoted(name)} is not in namespace {quoted(arguments.namespace)}")
    return f"{namespace or arguments.namespace or 'default'}/{pod}"


@contextmanager
def reporting_errors(program: str) -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except WarmpodError as error:
        sys.exit(f"{program}: {error}")
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except PermissionError as error:
        sys.exit(f"{program}: {printable(str(error))}. Run it as root.")
    except OSError as error:
        sys.exit(f"{program}: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
