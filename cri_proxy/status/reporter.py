"""Tells of each outcome in the log, to `warmpod explain`, and on the pod."""

import asyncio
import logging
import time

from warmpod.api.errors import printable
from warmpod.api.events import RECURRING, Event, Outcome
from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.clients.kube import Kube
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.status import starts
from warmpod.cri_proxy.status.conditions import Conditions
from warmpod.cri_proxy.status.counters import COUNTERS
from warmpod.lifecycle import history
from warmpod.lifecycle.plan import Pod

log = logging.getLogger(__name__)

_RETRY_AFTER = (1, 5, 30)
_MAX_UNSENT = 500
# A pod's sleeps and wakes are posted at most once in this many seconds. All are counted.
_RECURRING_PAUSE = 60


class Reporter:
    def __init__(self, settings: Settings, kube: Kube) -> None:
        self._settings, self._kube = settings, kube
        self.conditions = Conditions(kube)
        self.starts = starts.Starts(settings, kube, self.conditions)
        self._unsent = 0
        self._recent: dict[tuple[str, str], float] = {}

    def report(
        self, pod: Pod, container: str, outcome: Outcome, time_ns: int = 0, created: float = 0
    ) -> asyncio.Task[None]:
        """The result is done once the event is posted. With the same time, it is told only once.

        `created` is when the container was.
        """
        time_ns = time_ns or time.time_ns()
        is_new = True
        with failing_open("recording an outcome"):
            entry = history.HistoryEntry(time_ns / 1e9, container, outcome)
            is_new = history.add(self._settings, pod, entry)
        if is_new:
            self._note(pod, container, outcome)
        posts = [tasks.spawn("posting an event", self._post(pod, container, outcome, time_ns))]
        if outcome.event in starts.EVENTS:
            began = (created or time_ns / 1e9) if is_new else None
            noting = self.starts.note(pod, container, outcome, began)
            posts.append(tasks.spawn("noting a start", noting))
        elif outcome.event is Event.NOT_CAPTURED:
            noting = self.starts.note_not_captured(pod, container, outcome, is_new)
            posts.append(tasks.spawn("noting a start", noting))
        return tasks.spawn("reporting an outcome", asyncio.wait(posts))

    def _note(self, pod: Pod, container: str, outcome: Outcome) -> None:
        level = logging.WARNING if outcome.is_warning else logging.INFO
        subject = printable(f"{pod} {container}".strip())
        fields = {
            "namespace": pod.namespace,
            "pod": pod.name,
            "container": container or None,
            "event": outcome.event.value,
            "reason": outcome.reason.value if outcome.reason else None,
            "snapshot": outcome.snapshot,
            "phases": outcome.phases,
        }
        log.log(level, "%s: %s: %s", subject, outcome.event.value, outcome.message(), extra=fields)
        with failing_open("counting an outcome"):
            COUNTERS.outcome(outcome)
            COUNTERS.save(self._settings)

    def _is_too_soon(self, pod: Pod, outcome: Outcome) -> bool:
        if outcome.event not in RECURRING:
            return False
        kind = (
            outcome.event.value if outcome.event in (Event.ASLEEP, Event.AWAKE) else outcome.detail
        )
        now = tasks.now()
        self._recent = {key: at for key, at in self._recent.items() if now - at < _RECURRING_PAUSE}
        return self._recent.setdefault((pod.uid, kind), now) != now

    async def _post(self, pod: Pod, container: str, outcome: Outcome, time_ns: int) -> None:
        if self._unsent >= _MAX_UNSENT or self._is_too_soon(pod, outcome):
            return
        self._unsent += 1
        try:
            await tasks.retrying(
                lambda: self._kube.post(pod, container, outcome, time_ns), _RETRY_AFTER
            )
        except Exception as error:  # noqa: BLE001 - an event is never worth more than a log line
            problem = printable(str(error))
            log.warning("%s: an event could not be posted: %s", printable(str(pod)), problem)
        finally:
            self._unsent -= 1
