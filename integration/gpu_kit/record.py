"""The results of a run. The file is whole at every moment, however the run ends."""

import datetime
import json
import os
from enum import Enum

FORMAT = 1
MAX_FILE = 8 << 20
# The steps whose times are compared, in the order of the summary.
TIMED = ("cold start", "capture", "restore")

# A restore of this many bytes of weights, with 16 loader threads, should take at most this long.
TARGET_BYTES, TARGET_SECONDS = 16 * 10**9, 5
TARGET_STAGE, TARGET_STEP = "warmpod", "restore, 16 threads"


class Verdict(str, Enum):
    NOT_REACHED = "not reached"
    RUNNING = "running"
    PASSED = "passed"
    FAILED = "failed"
    NOT_ALLOWED = "not allowed"
    TIMED_OUT = "timed out"
    NO_TIME = "no time left"
    # A step that only looks, and so can neither pass nor fail.
    OBSERVED = "observed"


class Record:
    def __init__(self, path, is_rehearsal, about, names):
        self._path = path
        self.data = {
            "format": FORMAT,
            "rehearsal": is_rehearsal,
            "started": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "finished": False,
            **about,
            "hardware": {},
            "versions": {},
            "machine": {},
            "stages": {name: {"verdict": Verdict.NOT_REACHED, "steps": []} for name in names},
            "conformance": [],
        }
        self._write()

    def update(self, **fields):
        self.data.update(fields)
        self._write()

    def mark(self, stage, verdict, **fields):
        self.data["stages"][stage].update(verdict=verdict, **fields)
        self._write()

    def add(self, stage, line):
        """`line` is a conformance case, some facts, or a step that has begun or ended."""
        if "case" in line:
            self.data["conformance"].append(line)
        elif "facts" in line:
            for section, facts in line["facts"].items():
                self.data[section].update(facts)
        else:
            steps = self.data["stages"][stage]["steps"]
            steps[:] = [*(step for step in steps if step["step"] != line["step"]), line]
        self._write()

    def has_passed(self):
        verdicts = {stage["verdict"] for stage in self.data["stages"].values()}
        return verdicts == {Verdict.PASSED} and not self.data.get("left_behind")

    def _write(self):
        text = json.dumps(self.data, indent=1)
        if len(text) > MAX_FILE:
            text = json.dumps(_shortened(self.data, MAX_FILE // 256), separators=(",", ":"))
        draft = self._path.with_suffix(".new")
        draft.write_text(text + "\n")
        os.replace(draft, self._path)


def _shortened(data, limit):
    """A case that is too large keeps its name and verdict."""

    def fitted(case):
        short = {"case": case["case"], "verdict": case.get("verdict"), "is_cut": True}
        return case if len(json.dumps(case)) <= limit else short

    return {**data, "conformance": [fitted(case) for case in data["conformance"]]}


def timings(data):
    """(stage, step) for each start and capture that passed."""
    return [
        (name, step)
        for name, stage in data["stages"].items()
        for step in stage["steps"]
        if step["verdict"] == Verdict.PASSED and step["step"].startswith(TIMED)
    ]


def weights(data):
    """The size that really ran."""
    machine = data["machine"]
    if not machine.get("model"):
        return "none"
    size, wanted = machine["weights"], machine["wanted_weights"]
    shortfall = f", where {wanted / 1e9:.2f} GB were wanted" if size < wanted else ""
    return f"{size / 1e9:.2f} GB{shortfall}"


def against_target(data):
    """A time says nothing of the target unless the weights had its size."""
    place = TARGET_STAGE, TARGET_STEP
    timed = [step for stage, step in timings(data) if (stage, step["step"]) == place]
    if data["rehearsal"] or not timed:
        return "not measured"
    if not TARGET_BYTES <= data["machine"]["weights"] < 1.02 * TARGET_BYTES:
        return f"not measured, because it is for {TARGET_BYTES / 1e9:g} GB"
    seconds = sum(timed[0]["phases"].values())
    verdict = "met" if seconds <= TARGET_SECONDS else "missed"
    return f"{verdict}, with {seconds:.2f} s against {TARGET_SECONDS} s"


def described(phases):
    return ", ".join(f"{name} {time:.2f}" for name, time in phases.items() if time >= 0.005)


def trim(log):
    """Keep both ends: the first error is the cause, and the last lines say how it ended."""
    if not log.exists() or log.stat().st_size <= MAX_FILE:
        return
    with open(log, "r+b") as file:
        file.seek(-MAX_FILE // 4, os.SEEK_END)
        end = file.read()
        file.truncate(file.seek(MAX_FILE // 4))
        file.write(b"\n[cut]\n" + end)
