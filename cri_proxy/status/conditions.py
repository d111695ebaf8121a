"""Writes warmpod's pod conditions. Of several changes in a row, only the latest is sent."""

import asyncio
import logging
from contextlib import suppress

from warmpod.api import annotations
from warmpod.api.errors import SnapshotError, printable
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.clients.kube import Kube
from warmpod.kube.api import ApiError, Json
from warmpod.lifecycle.plan import Pod

log = logging.getLogger(__name__)

# Models that take turns can sleep many times a second, and the API server need not hear of each.
_PAUSE = 1
_RETRY_AFTER = (1, 2, 5, 30, 120)


class Conditions:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        # By pod and type, for as long as a task is writing it.
        self._wanted: dict[tuple[Pod, str], Json] = {}
        # Whether it is asleep, for each running container that may sleep.
        self._sleepers: dict[Pod, dict[str, bool]] = {}

    def set(self, pod: Pod, condition: Json) -> None:
        key = pod, condition["type"]
        if key not in self._wanted:
            tasks.spawn("setting a condition", self._write(key))
        self._wanted[key] = condition

    def note_sleep(self, pod: Pod, container: str, is_asleep: bool | None) -> None:
        """None means that the container has ended."""
        known = self._sleepers.setdefault(pod, {})
        has_changed = known.pop(container, None) is not is_asleep
        if is_asleep is not None:
            known[container] = is_asleep
        if not known:
            del self._sleepers[pod]
        if has_changed and self._kube.is_configured:
            self.set(pod, _of_sleep(known))

    async def _write(self, key: tuple[Pod, str]) -> None:
        pod, _ = key
        pauses = list(_RETRY_AFTER)
        written = None
        try:
            while self._wanted[key] != written and pauses:
                wanted = self._wanted[key]
                try:
                    await self._kube.set_condition(pod, wanted)
                except (SnapshotError, ApiError) as error:
                    with suppress(SnapshotError):
                        if await self._kube.pod_if_present(pod) is None:
                            return
                    subject = printable(str(pod))
                    log.info("%s: no condition was set: %s", subject, printable(str(error)))
                    await asyncio.sleep(pauses.pop(0))
                else:
                    written = wanted
                    await asyncio.sleep(_PAUSE)
        finally:
            del self._wanted[key]


def _of_sleep(is_asleep: dict[str, bool]) -> Json:
    """It is true while any container sleeps."""
    names = sorted(name for name in is_asleep if is_asleep[name])
    return {
        "type": annotations.SLEEP_CONDITION,
        "status": str(bool(names)),
        "reason": "Asleep" if names else "Awake",
        "message": f"Asleep: {', '.join(names)}." if names else "No container is asleep.",
    }
