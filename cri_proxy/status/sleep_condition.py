"""Keeps the pod condition that shows whether a pod is asleep now."""

import asyncio
import logging
from dataclasses import dataclass, field

from warmpod.api import annotations
from warmpod.api.errors import SnapshotError, printable
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.clients.kube import Kube
from warmpod.kube.api import ApiError, Json
from warmpod.lifecycle.plan import Pod

log = logging.getLogger(__name__)

# Models that take turns can sleep many times a second, and the API server need not hear of each.
_PAUSE = 1
_RETRY_AFTER = (1, 5, 30, 120)


@dataclass
class _Known:
    # For each running container that may sleep.
    is_asleep: dict[str, bool] = field(default_factory=dict)
    written: Json | None = None
    is_writing: bool = False


class SleepConditions:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._pods: dict[Pod, _Known] = {}

    def note(self, pod: Pod, container: str, is_asleep: bool | None) -> None:
        """None means that the container has ended."""
        if not self._kube.is_configured:
            return
        known = self._pods.setdefault(pod, _Known())
        if is_asleep is None:
            known.is_asleep.pop(container, None)
        elif known.is_asleep.get(container) is is_asleep:
            return
        else:
            known.is_asleep[container] = is_asleep
        if not known.is_writing:
            known.is_writing = True
            tasks.spawn("setting a condition", self._write(pod, known))

    async def _write(self, pod: Pod, known: _Known) -> None:
        pauses = list(_RETRY_AFTER)
        try:
            while (wanted := condition(known.is_asleep)) != known.written and pauses:
                try:
                    await self._kube.set_condition((await self._kube.pod(pod))["metadata"], wanted)
                except (SnapshotError, ApiError) as error:
                    if not known.is_asleep:
                        # Its containers have ended, so the pod has most likely been deleted.
                        return
                    log.info(
                        "%s: no condition was set: %s", *map(printable, (str(pod), str(error)))
                    )
                    await asyncio.sleep(pauses.pop(0))
                else:
                    known.written = wanted
                    await asyncio.sleep(_PAUSE)
        finally:
            known.is_writing = False
            if not known.is_asleep:
                del self._pods[pod]


def condition(is_asleep: dict[str, bool]) -> Json:
    """It is true while any container sleeps."""
    names = sorted(name for name in is_asleep if is_asleep[name])
    return {
        "type": annotations.SLEEP_CONDITION,
        "status": str(bool(names)),
        "reason": "Asleep" if names else "Awake",
        "message": f"Asleep: {', '.join(names)}." if names else "No container is asleep.",
    }
