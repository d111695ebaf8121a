"""Serve until told to stop."""

import asyncio
import gc
import importlib
import logging
import os
import signal
import socket
import stat
from collections.abc import Callable

import grpc
import uvloop

from warmpod.api.errors import WarmpodError
from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import LIMITS, failing_open
from warmpod.cri_proxy.serving import relay, systemd
from warmpod.cri_proxy.serving.assembly import Proxy
from warmpod.cri_proxy.status import about
from warmpod.cri_proxy.status.counters import COUNTERS
from warmpod.linux import locks, tools
from warmpod.store.secret import of_node

log = logging.getLogger(__name__)

_GRACE = 5


def serve(
    settings: Settings, install_wrappers: Callable[[Settings], None], config_problem: str = ""
) -> None:
    if config_problem:
        log.error("%s", config_problem)
    inherited = systemd.listener()
    # Whoever can reach the socket can run anything as root.
    os.umask(0o077)
    for folder in (settings.containers_dir, os.path.dirname(settings.listen)):
        os.makedirs(folder, exist_ok=True)
    with open(os.path.join(settings.run_dir, "serve.lock"), "w") as lock:
        if not locks.take(lock.fileno()):
            raise WarmpodError(
                f"Another `warmpod serve` is using {settings.run_dir}", "Stop that one first."
            )
        if inherited is None:
            _require_free(settings.listen)
        tools.put_first(settings.tools_dir)
        # A full or read-only disk costs snapshots. It must not cost the node its runtime.
        secret = os.urandom(32)
        with failing_open(f"setting up {settings.state_dir}"):
            install_wrappers(settings)
            secret = of_node(settings)
        with failing_open("reading the totals"):
            COUNTERS.load(settings)
        # A full collection holds up every call. It need not visit what has been imported.
        gc.freeze()
        uvloop.run(_serve(settings, secret, install_wrappers, inherited, config_problem))


def _require_free(path: str) -> None:
    """gRPC would unlink whatever socket is there."""
    if not os.path.lexists(path):
        return
    with socket.socket(socket.AF_UNIX) as probe:
        if not stat.S_ISSOCK(os.lstat(path).st_mode) or probe.connect_ex(path) == 0:
            raise WarmpodError(f"{path} is in use", "Set listen to a path of warmpod's own.")


async def _serve(
    settings: Settings,
    secret: bytes,
    install_wrappers: Callable[[Settings], None],
    inherited: socket.socket | None,
    config_problem: str,
) -> None:
    proxy = Proxy(settings, secret, install_wrappers)
    handlers = [about.handler(config_problem), *proxy.handlers]
    server = grpc.aio.server(handlers=handlers, options=LIMITS)
    path = os.path.join(settings.run_dir, "grpc.sock") if inherited else settings.listen
    server.add_insecure_port(f"unix:{path}")
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await server.start()
    door = await relay.start(inherited, path) if inherited else None
    public = inherited.getsockname() if inherited else path
    log.info("forwarding %s to %s", public, settings.containerd)
    tasks.spawn("reporting to systemd", systemd.report())
    proxy.begin()
    if settings.metrics.listen:
        tasks.spawn("serving metrics", _monitor(settings, config_problem))
    await stop.wait()
    if door:
        # From now on callers wait in systemd's queue, for the next proxy.
        door.close()
    await server.stop(_GRACE)
    # Threads may be stuck on a volume. Captures see their channel close, and wind up by themselves.
    logging.shutdown()
    os._exit(0)


async def _monitor(settings: Settings, config_problem: str) -> None:
    # Loaded late and aside, so that a restarted proxy forwards first.
    monitor = await asyncio.to_thread(importlib.import_module, "warmpod.cri_proxy.status.monitor")
    await monitor.serve(settings, config_problem)
