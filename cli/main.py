"""The `warmpod` command line."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib import metadata

from cli import explain, snapshots
from warmpod import config
from warmpod.errors import WarmpodError, printable
from warmpod.settings import Settings

Command = Callable[[Settings, argparse.Namespace], None]


def serve(settings: Settings, _: argparse.Namespace) -> None:
    # Imported here: no other command should wait for gRPC to load.
    from cri_proxy import server
    from shim import wrapper

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("cri_proxy").setLevel(settings.log_level.upper())
    server.serve(settings, wrapper.install)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="warmpod",
        description="Start Kubernetes model servers from snapshots of their CPU and GPU memory.",
        epilog="example: warmpod explain prod/llm-7d4b",
    )
    top.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    about_config = f"the config file (default: {config.DEFAULT_PATH}, if it exists)"
    top.add_argument("--config", metavar="FILE", help=about_config)
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, run: Command, summary: str, example: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=f"example: warmpod {name} {example}"
        )
        command.add_argument(
            "--config", metavar="FILE", default=argparse.SUPPRESS, help=about_config
        )
        if run not in (serve, snapshots.remove):
            command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(run=run)
        return command

    about_id = "a snapshot's id, or the start of one"
    add("serve", serve, "run the proxy between the kubelet and containerd", "--config my.toml")
    listing = add("ls", snapshots.show_all, "list this node's snapshots", "-n prod --json")
    listing.add_argument("-n", "--namespace", default="", help="only this namespace's")
    inspect = add(
        "inspect", snapshots.show, "show a snapshot, and what its replicas share", "3f9a1c"
    )
    inspect.add_argument("id", metavar="ID", help=about_id)
    why = add("explain", explain.show, "say why a pod was or was not restored", "prod/llm-7d4b")
    why.add_argument("pod", metavar="NAMESPACE/POD")
    remove = add(
        "rm", snapshots.remove, "remove snapshots; running pods are not affected", "3f9a1c"
    )
    remove.add_argument("ids", metavar="ID", nargs="+", help=about_id)
    return top


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"warmpod {metadata.version('warmpod')}")
        parser.exit()


def main() -> None:
    arguments = parser().parse_args()
    try:
        arguments.run(config.load(arguments.config), arguments)
        sys.stdout.flush()
    except WarmpodError as error:
        sys.exit(f"warmpod: {error}")
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except PermissionError as error:
        sys.exit(f"warmpod: {printable(str(error))}. Run it as root.")
    except OSError as error:
        sys.exit(f"warmpod: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
