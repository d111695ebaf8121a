"""warmpod serve."""

import argparse
import os
import socket

from warmpod.api import config
from warmpod.api.errors import WarmpodError, quoted
from warmpod.api.settings import Settings
from warmpod.cli.commands import Commands


def register(commands: Commands) -> None:
    summary = "run the proxy between the kubelet and containerd"
    command = commands.add("serve", serve, summary, "--config my.toml", reports=False)
    command.add_argument(
        "--fallback-config", metavar="FILE", help="serve with this file if the config is wrong"
    )
    command.set_defaults(load=_load, config_problem="")


def _load(arguments: argparse.Namespace) -> Settings:
    """A mistake in the config must not leave the kubelet without a runtime at the next reboot."""
    try:
        settings = config.load(arguments.config)
        if os.path.exists(arguments.fallback_config or ""):
            _require_containerd(settings, config.load(arguments.fallback_config))
        return settings
    except WarmpodError as error:
        if not os.path.exists(arguments.fallback_config or ""):
            raise
        arguments.config_problem = f"{error} {arguments.fallback_config} is used in its place."
        return config.load(arguments.fallback_config)


def _require_containerd(settings: Settings, good: Settings) -> None:
    """At boot neither socket may exist yet, so the one that has worked is the better guess."""
    if settings.containerd != good.containerd:
        with socket.socket(socket.AF_UNIX) as line:
            if line.connect_ex(settings.containerd):
                raise WarmpodError(f"Nothing listens on containerd = {quoted(settings.containerd)}")


def serve(settings: Settings, arguments: argparse.Namespace) -> None:
    # Imported here: no other command should wait for gRPC to load.
    from warmpod.cri_proxy.serving import server
    from warmpod.cri_proxy.status import logs
    from warmpod.shim.starting import wrapper

    logs.configure(settings)
    server.serve(settings, wrapper.install, arguments.config_problem)
