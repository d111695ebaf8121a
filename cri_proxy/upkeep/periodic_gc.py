"""Runs the node's housekeeping every hour, and sooner when the disk is short."""

import asyncio
import logging
import time

from warmpod.api.settings import Settings
from warmpod.cri_proxy.forward import failing_open
from warmpod.store import gc
from warmpod.transfer.client import Operation, TransferClient, TransferRequest

log = logging.getLogger(__name__)

# The kubelet looks at the disk every 10 s too, and evicts pods.
_LOOK_EVERY = 10
_USUAL_PERIOD = 3600
_SHORT_PERIOD = 60


async def forever(settings: Settings) -> None:
    last = -float(_USUAL_PERIOD)
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        with failing_open("housekeeping"):
            is_short = await asyncio.to_thread(gc.lacking, settings)
            if time.monotonic() - last >= (_SHORT_PERIOD if is_short else _USUAL_PERIOD):
                last = time.monotonic()
                with TransferClient(settings) as client:
                    for line in (await client.run(TransferRequest(Operation.TIDY))).lines:
                        log.info("%s", line)
