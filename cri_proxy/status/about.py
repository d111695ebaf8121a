"""The one call that the proxy answers about itself, for `status`, `doctor` and `install`.

It is on the CRI socket, so that it works with metrics turned off, and only root can call it.
"""

import os
import time
from typing import Any

import grpc
import msgspec

from warmpod.cri_proxy.status.counters import COUNTERS

_SERVICE, _NAME = "warmpod.v1.Proxy", "About"
METHOD = f"/{_SERVICE}/{_NAME}"


class About(msgspec.Struct, frozen=True):
    pid: int
    started: float
    # The kubelet lists sandboxes every second, so this shows whether it is the proxy's caller.
    listings: int
    config_problem: str = ""


def handler(config_problem: str) -> grpc.GenericRpcHandler:
    started = time.time()

    async def answer(*_: Any) -> bytes:
        return msgspec.json.encode(About(os.getpid(), started, COUNTERS.listings, config_problem))

    methods: dict[str, Any] = {_NAME: grpc.unary_unary_rpc_method_handler(answer)}
    return grpc.method_handlers_generic_handler(_SERVICE, methods)
