"""Corrects the time that a restore has saved, by when its pod really gets Ready."""

import asyncio
import math
import time
from contextlib import suppress

from warmpod.api import probes
from warmpod.api.errors import SnapshotError
from warmpod.api.probes import Schedule
from warmpod.cri_proxy.clients.kube import Kube
from warmpod.cri_proxy.status.counters import COUNTERS
from warmpod.lifecycle.plan import RestorePlan

# The API server is asked after this many seconds, or after this share of the wait so far.
_POLL, _POLL_SHARE = 1, 0.1


def cold_ready(schedules: tuple[Schedule, ...], cold_start: float) -> float:
    """When the kubelet's probes would have found a cold container ready."""
    periods = {schedule.field: schedule.period for schedule in schedules}
    period = periods.get("startupProbe") or periods.get("readinessProbe")
    seconds = max(cold_start, probes.ready_delay(schedules))
    return math.ceil(seconds / period) * period if period else seconds


async def follow(kube: Kube, plan: RestorePlan, created: float, counted: float) -> None:
    """`counted` is what the restore's event has added to the total."""
    cold, least = cold_ready(plan.container.schedules, plan.cold_start_seconds), min(0, counted)
    took, is_ready = time.time() - created, False
    # Another container may keep the pod waiting, and it would do so in a cold pod too.
    while not is_ready and cold - took > least:
        await asyncio.sleep(pause := max(_POLL, took * _POLL_SHARE))
        took = time.time() - created - pause / 2
        with suppress(SnapshotError):
            conditions = (await kube.pod(plan.container.pod))["status"].get("conditions", [])
            is_ready = ("ContainersReady", "True") in ((c["type"], c["status"]) for c in conditions)
            saved = max(least, cold - took)
            saved = saved if is_ready else min(saved, counted)
            COUNTERS.totals.saved_seconds += saved - counted
            COUNTERS.save(plan.settings)
            counted = saved
