"""Serve /metrics and /healthz. Anyone on the node may ask, so what they can cost is bounded."""

import asyncio
import copy
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Coroutine
from concurrent import futures
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

import grpc
from prometheus_client import CollectorRegistry, MetricsHandler

from warmpod.api.settings import Settings
from warmpod.cri_proxy.clients import containerd
from warmpod.cri_proxy.forward import RUNTIME, failing_open
from warmpod.cri_proxy.status import disk_use, metrics
from warmpod.cri_proxy.status.counters import COUNTERS, Totals

log = logging.getLogger(__name__)
T = TypeVar("T")

_TIMEOUT = 3
_MAX_CALLERS = 8
_REBIND_AFTER = 5
_DISK_USE_LIFE = 10


async def serve(settings: Settings, config_problem: str) -> None:
    COUNTERS.record_with(metrics.record)
    pages, is_told = _Pages(settings, config_problem), False
    while True:
        try:
            server = _Server(settings.metrics.listen, pages)
            break
        except OSError as error:
            if not is_told:
                problem = "no metrics until %s can be listened on (%s); see metrics.listen"
                log.warning(problem, settings.metrics.listen, error.strerror)
            is_told = True
            await asyncio.sleep(_REBIND_AFTER)
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()


class _Pages:
    """What the pages show. It is made on the event loop, and asked by the server's threads."""

    def __init__(self, settings: Settings, config_problem: str) -> None:
        self._settings, self._config_problem = settings, config_problem
        self._loop = asyncio.get_running_loop()
        channel = containerd.connect(settings.containerd)
        self._version: Any = channel.unary_unary(f"{RUNTIME}Version")
        # One thread, so that a hung disk costs one thread and the store's metrics alone.
        self._disk = futures.ThreadPoolExecutor(1, "disk-use")
        self._measuring: futures.Future[disk_use.DiskUse] | None = None
        self._due = 0.0

    def scrape(self) -> CollectorRegistry:
        totals, measuring = self._on_loop(self._begin_scrape())
        is_up, use = self.is_healthy(), None
        with failing_open("measuring the store"), suppress(futures.TimeoutError):
            use = measuring.result(_TIMEOUT)
        workloads = COUNTERS.usage.workloads
        return metrics.for_scrape(totals, is_up, self._config_problem, use, workloads)

    def is_healthy(self) -> bool:
        return self._on_loop(self._is_containerd_up())

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(2 * _TIMEOUT)

    async def _begin_scrape(self) -> tuple[Totals, futures.Future[disk_use.DiskUse]]:
        if self._measuring is None or (self._measuring.done() and time.monotonic() > self._due):
            self._measuring = self._disk.submit(self._measure)
        return copy.deepcopy(COUNTERS.totals), self._measuring

    def _measure(self) -> disk_use.DiskUse:
        """Measuring competes with forwarding, so a store of many files is measured more rarely."""
        began = time.monotonic()
        try:
            return disk_use.measure(self._settings)
        finally:
            self._due = began + max(_DISK_USE_LIFE, 100 * (time.monotonic() - began))

    async def _is_containerd_up(self) -> bool:
        try:
            await self._version(b"", timeout=_TIMEOUT)
        except grpc.aio.AioRpcError:
            return False
        return True


class _Server(socketserver.ThreadingTCPServer):
    """prometheus_client's own server would start a thread for every caller, with no limit."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, pages: _Pages) -> None:
        host, _, port = address.rpartition(":")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.pages, self._room = pages, threading.Semaphore(_MAX_CALLERS)
        super().__init__((host.strip("[]"), int(port)), _Request)

    def verify_request(self, *_: Any) -> bool:
        return self._room.acquire(timeout=_TIMEOUT)

    def process_request_thread(self, *arguments: Any) -> None:
        try:
            super().process_request_thread(*arguments)
        finally:
            self._room.release()

    def handle_error(self, *_: Any) -> None:
        log.debug("a request for metrics broke off", exc_info=True)


class _Request(MetricsHandler):
    server: _Server
    timeout = _TIMEOUT

    def do_GET(self) -> None:
        path, pages = self.path.partition("?")[0], self.server.pages
        status, text = HTTPStatus.INTERNAL_SERVER_ERROR, "The proxy's log has the cause."
        with failing_open("answering a request for metrics or health"):
            if path == "/metrics":
                self.registry, status = pages.scrape(), HTTPStatus.OK
            elif path != "/healthz":
                status, text = HTTPStatus.NOT_FOUND, "There are /metrics and /healthz."
            elif pages.is_healthy():
                status, text = HTTPStatus.OK, "ok"
            else:
                status, text = HTTPStatus.SERVICE_UNAVAILABLE, "containerd does not answer"
        if (path, status) == ("/metrics", HTTPStatus.OK):
            super().do_GET()
            return
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
