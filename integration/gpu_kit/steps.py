"""The inside of a stage: its steps, their time limits, and the lines that report them."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

from integration.gpu_kit import layout, leftovers
from integration.gpu_kit.record import Verdict
from integration.gpu_kit.runner import NOT_ALLOWED

_MAX_TEXT = 20_000


class Failure(Exception):
    pass


class Missing(Exception):
    """The machine lacks what the step needs."""


class OutOfTime(BaseException):
    """Not an Exception, so that no fallback in the product takes it."""


class Steps:
    def __init__(self, work, seconds):
        self.work = work
        known = json.loads(work.facts.read_text())
        self.is_rehearsal, self.machine = known["rehearsal"], known["machine"]
        self.hardware = known["hardware"]
        self.obstacles = self.machine["obstacles"]
        self._deadline = time.monotonic() + seconds
        self._verdicts = {}

    @property
    def left(self):
        return self._deadline - time.monotonic()

    def passed(self, name):
        return self._verdicts.get(name) is Verdict.PASSED

    def facts(self, **sections):
        self.machine.update(sections.get("machine", {}))
        self._report({"facts": sections})

    @contextmanager
    def step(self, name, seconds, needs=(), observes=False):
        """Yields a dict for what the step finds. An error ends the step, and not the stage.

        A failure counts as not allowed if the survey found one of `needs` missing.
        """
        found, started = {}, time.monotonic()
        self._report({"step": name, "verdict": Verdict.RUNNING})
        print(f"-- {name}", flush=True)
        signal.signal(signal.SIGALRM, _out_of_time)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, max(0.01, min(seconds, self.left)))
                yield found
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            verdict = Verdict.PASSED
        except (Exception, OutOfTime) as error:  # noqa: BLE001 - recorded, and the stage goes on
            traceback.print_exc()
            found["error"] = f"{type(error).__name__}: {error}"[:_MAX_TEXT]
            if lacking := [need for need in needs if need in self.obstacles]:
                found["lacks"] = lacking
            is_excused = lacking or isinstance(error, Missing)
            verdict = Verdict.NOT_ALLOWED if is_excused else Verdict.FAILED
        verdict = self._verdicts[name] = Verdict.OBSERVED if observes else verdict
        spent = round(time.monotonic() - started, 3)
        self._report({"step": name, "verdict": verdict, "seconds": spent, **found})

    def note_missing(self, name, why):
        self._verdicts[name] = Verdict.NOT_ALLOWED
        self._report({"step": name, "verdict": Verdict.NOT_ALLOWED, "error": why})

    @contextmanager
    def criu_log_kept_on_failure(self, path):
        try:
            yield
        except BaseException:
            if path.exists():
                self._keep(path)
            raise

    def _keep(self, path):
        lines = path.read_text(errors="replace").splitlines()
        errors = [line for line in lines if "Error" in line or "Warn" in line][:100]
        with open(Path(self.machine["out"], layout.CRIU_LOG), "a") as log:
            print(f"==== {path}", *errors, "...", *lines[-400:], sep="\n", file=log)

    def status(self):
        verdicts = set(self._verdicts.values())
        if Verdict.FAILED in verdicts:
            return 1
        if Verdict.NOT_ALLOWED in verdicts:
            return NOT_ALLOWED
        return 0 if Verdict.PASSED in verdicts else 1

    def _report(self, line):
        with open(self.work.lines, "a") as lines:
            lines.write(json.dumps(line, default=str) + "\n")


def _out_of_time(*_):
    raise OutOfTime("the step ran out of time")


def run(stage):
    """The whole of a stage's process."""
    steps = Steps(layout.Work(), float(sys.argv[1]))
    # As containerd's shim does, so that it can wait for a container to end.
    leftovers.adopt_orphans()
    stage(steps)
    sys.stdout.flush()
    # A thread may be stuck in the driver.
    os._exit(steps.status())


def output_of(*command, check=True, **options):
    """Both streams. It waits neither for a child that will not die, nor for that child's own."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    child = subprocess.Popen(list(map(str, command)), **pipes, **options)
    lines = []

    def read():
        for line in child.stdout:
            lines.append(line)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        child.wait()
    except BaseException:
        child.kill()
        print(b"".join(lines).decode(errors="replace"))
        raise
    reader.join(1)
    text = b"".join(lines).decode(errors="replace").strip()
    if check and child.returncode:
        print(text)
        raise Failure(f"{Path(command[0]).name} ended with {child.returncode}: {text[-2000:]}")
    return text[-_MAX_TEXT:]
