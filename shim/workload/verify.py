"""Check that a container still gives its answer after its memory has been moved.

Checksums prove a snapshot's bytes. Only an answer shows that the driver has put them back.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warmpod.api.errors import Overdue, SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import CapturePlan, Container
from warmpod.lifecycle.steps import Step
from warmpod.linux import atomicfile
from warmpod.shim.workload.hooks import AnswerDeclined, Hooks
from warmpod.snapshot import answers
from warmpod.snapshot.answers import Answers
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Layout

# Between two answers, so that a time in whole seconds differs too.
_APART = 1.05
# Damage lasts. A duration that was equal twice by chance must not cost the source pod a restart.
_MORE_TRIES = 2


def require_same(hooks: Hooks, container: Container, layout: Layout, manifest: Manifest) -> str:
    """For a restored container, with one request. Returns a sentence for its event."""
    known = atomicfile.read(layout.answers, Answers)
    try:
        _require_same(hooks, container, known, manifest.is_on_demand, "its answer")
    except AnswerDeclined as failure:
        # Another container of the pod may have kept it busy. That is not the snapshot's fault.
        raise Overdue(failure.reason, failure.detail) from None
    return f"It gave the source pod's answer to {known.question}."


class SourceCheck:
    """Asks the source container before its pause, and again after it."""

    def __init__(self, hooks: Hooks, plan: CapturePlan) -> None:
        self._hooks, self._container = hooks, plan.container
        self._has_served = plan.on_demand is not None
        self._known: Answers | None = None
        # What restored pods are checked on, or why they are not.
        self.summary = ""

    @contextmanager
    def around_pause(self, was_moved: Callable[[], bool]) -> Iterator[None]:
        """`was_moved` tells whether the running container's GPU memory has left and come back."""
        self._ask_twice()
        try:
            yield
        except SnapshotError:
            if was_moved():
                self._confirm(was_moved=True)
            raise
        self._confirm(was_moved())

    def save(self, staged: Layout) -> None:
        if self._known:
            atomicfile.write(staged.answers, self._known)

    def _ask_twice(self) -> None:
        """Both before the pause. Otherwise damage would pass for a field that varies."""
        if self._container.verify:
            self._keep(self._ask_hook())
            return
        engine = self._hooks.engine
        # A workload that uses the control directory has put its engine to sleep.
        if not engine or not engine.is_adapted or self._container.control_dir:
            return
        try:
            self._keep(self._ask_engine(engine.name))
        except SnapshotError as failure:
            # A container that has served may have an agent from before this check existed.
            is_broken = failure.reason is Reason.ENGINE_FAILED and not self._has_served
            if isinstance(failure, Overdue) or (
                is_broken and not isinstance(failure, AnswerDeclined)
            ):
                raise
            self.summary = f"Its answer is not checked: {failure.detail}. Set warmpod.io/verify."

    def _ask_hook(self) -> Answers:
        first = self._hooks.answer()
        time.sleep(_APART)
        second = self._hooks.answer()
        own = {name: text for name, text in _identity(self._container).items() if text in second}
        return Answers(first, second, identity=own)

    def _ask_engine(self, name: str) -> Answers:
        first, pids = self._hooks.engines_answer(self._has_served)
        second, _ = self._hooks.engines_answer(self._has_served, pids)
        return Answers(first, second, name, pids)

    def _keep(self, known: Answers) -> None:
        compared, left_out = answers.coverage(known)
        if not compared:
            cause = f"two of them differed in {left_out}" if left_out else "it is empty"
            detail = f"nothing is left to compare in the answer to {known.question}: {cause}"
            raise SnapshotError(Reason.HOOK_FAILED, detail)
        self._known = known
        fields = "1 field" if compared == 1 else f"{compared} fields"
        self.summary = f"Restored pods must repeat {fields} of its answer to {known.question}."
        if left_out:
            self.summary += f" Left out, because two answers differed: {left_out}."

    def _confirm(self, was_moved: bool) -> None:
        if self._known is None:
            return
        failure = self._failure()
        # Its users' requests may have come in meanwhile.
        if failure is None or (self._has_served and isinstance(failure, AnswerDeclined)):
            return
        # A restored pod has one try, so there is no snapshot in any case. If the source pod is
        # wrong, it would also pass its probes and give wrong answers.
        may_be_noise = self._has_served and not self._known.engine
        if was_moved and not may_be_noise and self._stays_wrong():
            self._hooks.kill(failure)
        raise failure

    def _stays_wrong(self) -> bool:
        for _ in range(_MORE_TRIES):
            time.sleep(_APART)
            failure = self._failure()
            if failure is None or isinstance(failure, AnswerDeclined):
                return False
        return True

    def _failure(self) -> SnapshotError | None:
        assert self._known
        steps.begin(Step.HOOKS, self._hooks.time_limit(None))
        whose = "after the pause, its answer"
        try:
            _require_same(self._hooks, self._container, self._known, self._has_served, whose)
        except SnapshotError as failure:
            return failure
        return None


def _require_same(
    hooks: Hooks, container: Container, known: Answers, has_served: bool, whose: str
) -> None:
    later = hooks.engines_answer(has_served, known.pids)[0] if known.engine else hooks.answer()
    difference = answers.difference(known, later, _identity(container))
    if difference:
        detail = f"{whose} to {known.question} differs from the one in the snapshot: {difference}"
        raise SnapshotError(Reason.ANSWER_DIFFERS, printable(detail, 800))


def _identity(container: Container) -> dict[str, str]:
    """What is new in each pod, and may rightly be in its answer."""
    found = {f"env {name}": value for name, value in container.identity.items()}
    found |= {f"address {index}": address for index, address in enumerate(container.addresses)}
    found |= {"name": container.pod.name, "uid": container.pod.uid}
    return {name: value for name, value in found.items() if value}
