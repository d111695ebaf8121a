"""Run the stages in turn, each within its time, whatever the one before has done.

This process calls no driver, and never waits without a limit. So it can always end the run.
"""

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from integration.gpu_kit import record as records
from integration.gpu_kit.record import Verdict

# A stage's exit status when the machine lacks what it needs.
NOT_ALLOWED = 77
_POLL = 0.05


class Stage(NamedTuple):
    name: str
    # Takes the seconds that the stage has and the record's data, and returns a command line.
    command: Callable
    # It also gets the time that the stages before it have left unused.
    seconds: float


class Runner:
    """`clear` ends all that a stage has left running, and returns what it could not end."""

    def __init__(self, record, work, log, clear):
        self._record, self._work, self._log, self._clear = record, work, log, clear
        self._is_interrupted = False

    def interrupt(self, *_):
        self._is_interrupted = True

    def run_all(self, stages):
        deadline = time.monotonic()
        for stage in stages:
            if self._is_interrupted:
                return
            deadline += stage.seconds
            seconds = deadline - time.monotonic()
            if seconds > 0:
                self._attempt(stage, seconds)
            else:
                self._end(stage, Verdict.NO_TIME)

    def _attempt(self, stage, seconds):
        started = time.monotonic()
        self._record.mark(stage.name, Verdict.RUNNING)
        try:
            verdict, cause = self._run(stage, seconds), {}
        except Exception as error:  # noqa: BLE001 - it is recorded, and the next stage runs
            verdict, cause = Verdict.FAILED, {"error": repr(error)}
        spent = round(time.monotonic() - started, 2)
        self._record.update(left_behind=self._clear())
        shutil.rmtree(self._work.scratch, ignore_errors=True)
        records.trim(self._log)
        self._end(stage, verdict, seconds=spent, **cause)

    def _end(self, stage, verdict, **fields):
        self._record.mark(stage.name, verdict, **fields)
        say(f"{stage.name}: {verdict.value}, {fields.get('seconds', 0):.0f} s")

    def _run(self, stage, seconds):
        self._work.scratch.mkdir(exist_ok=True)
        self._work.lines.write_text("")
        self._work.facts.write_text(json.dumps(self._record.data))
        limit = time.monotonic() + seconds
        # Not this process's own streams: one that cannot be killed would keep them open.
        with open(self._log, "a") as log, open(self._work.lines, "rb") as lines:
            print(f"\n==== {stage.name}", file=log, flush=True)
            child = subprocess.Popen(
                stage.command(seconds, self._record.data),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._work.scratch,
                start_new_session=True,
            )
            try:
                while child.poll() is None and time.monotonic() < limit:
                    if self._is_interrupted:
                        raise InterruptedError("the run was interrupted")
                    self._take(stage, lines)
                    time.sleep(_POLL)
            finally:
                status = child.returncode
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                self._take(stage, lines)
        known = {None: Verdict.TIMED_OUT, 0: Verdict.PASSED, NOT_ALLOWED: Verdict.NOT_ALLOWED}
        return known.get(status, Verdict.FAILED)

    def _take(self, stage, lines):
        while (text := lines.readline()).endswith(b"\n"):
            line = json.loads(text)
            self._record.add(stage.name, line)
            if line.get("verdict") in (Verdict.FAILED, Verdict.NOT_ALLOWED):
                name = line.get("step") or line["case"]
                why = line.get("error") or line.get("why", "")
                say(f"  {name}: {line['verdict']}. {why[:300]}")
        # The rest of the last line is still to come.
        lines.seek(-len(text), os.SEEK_CUR)


def say(text):
    with suppress(BrokenPipeError):
        print(text, flush=True)
