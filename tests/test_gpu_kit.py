"""The GPU kit's deadline, results and records. `make gpu-rehearsal` tests its rungs."""

import json
import sys
import time
from pathlib import Path

import pytest

from integration.gpu_kit import containers, keep, layout, record, rungs, servers, table
from integration.gpu_kit.ladder import Ladder, Rung, allowance
from integration.gpu_kit.steps import Failure
from warmpod.linux import procfs

ABOUT = {"commit": "0" * 40, "has_uncommitted_changes": False}
HANG = "import time; time.sleep(60)"


class Run:
    """A real ladder, whose rungs are snippets of Python."""

    def __init__(self, top):
        self.work, self.path, self.log = layout.Work(top), top / "record.json", top / "log"
        self.left_behind = []

    def climb(self, *steps, seconds=30):
        self.record = record.Record(self.path, True, ABOUT, [step.name for step in steps])
        self.record.update(machine={"obstacles": {"criu": "the kernel has none"}})
        self.ladder = Ladder(self.record, self.work, self.log, lambda: self.left_behind)
        self.ladder.climb(steps, time.monotonic() + seconds)
        self.written = json.loads(self.path.read_text())
        return {name: rung["verdict"] for name, rung in self.written["rungs"].items()}

    def steps(self, rung):
        return {step["step"]: step["verdict"] for step in self.written["rungs"][rung]["steps"]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv(layout.WORK_VARIABLE, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(keep.REPO))
    return Run(tmp_path)


def rung(name, code="", most=20, **shares):
    return Rung(name, lambda seconds, _: [sys.executable, "-c", code, str(seconds)], most, **shares)


def with_steps(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    return f"import time\nfrom integration.gpu_kit import steps\ndef go(run):\n{body}steps.run(go)"


def test_a_run_passes_when_every_rung_does(run):
    assert run.climb(rung("a"), rung("b")) == {"a": "passed", "b": "passed"}
    assert run.record.has_passed()


@pytest.mark.parametrize(
    ("first", "verdict"),
    [
        (rung("a", "exit(1)"), "failed"),
        (rung("a", "exit(77)"), "not allowed"),
        (rung("a", HANG, most=0.2), "timed out"),
        (rung("a", least=100), "no time left"),
        (Rung("a", lambda *_: ["/no/such/program"], 1), "failed"),
        (rung("a", with_steps("pass")), "failed"),
    ],
)
def test_any_other_end_is_recorded_and_fails_the_run_but_the_next_rung_runs(run, first, verdict):
    assert run.climb(first, rung("b")) == {"a": verdict, "b": "passed"}
    assert not run.record.has_passed()


def test_a_process_that_is_left_behind_fails_the_run(run):
    run.left_behind = ["process 5"]

    assert run.climb(rung("a")) == {"a": "passed"}
    assert not run.record.has_passed()


def test_the_deadline_ends_a_hung_rung_with_its_children(run):
    code = f"import os; print(os.fork() or '', flush=True); {HANG}"
    started = time.monotonic()

    verdicts = run.climb(rung("a", code), rung("b"), seconds=1)

    assert verdicts == {"a": "timed out", "b": "no time left"}
    (child,) = filter(str.isdigit, run.log.read_text().split())
    while procfs.is_alive(int(child)):
        assert time.monotonic() - started < 10


def test_slow_rungs_leave_the_product_its_time():
    ladder, left, given = rungs.of(Path("kit"), layout.Work("work")), 510, {}
    for index, each in enumerate(ladder):
        given[each.name] = max(0, allowance(each, ladder[index + 1 :], left))
        left -= given[each.name]

    assert given[rungs.PRODUCT] >= 180
    assert list(given)[-1] == rungs.RISKY


def test_steps_reach_the_file_while_their_rung_still_runs(run):
    wait = f"while 'first' not in open({str(run.path)!r}).read(): time.sleep(0.01)"

    verdicts = run.climb(rung("a", with_steps("with run.step('first', 5): pass", wait), most=10))

    assert verdicts == {"a": "passed"}


def test_a_step_that_fails_or_hangs_does_not_stop_the_next(run):
    code = with_steps(
        "with run.step('fails', 5): 1 / 0",
        "with run.step('hangs', 0.1): time.sleep(60)",
        "with run.step('works', 5): pass",
    )

    assert run.climb(rung("a", code)) == {"a": "failed"}
    assert run.steps("a") == {"fails": "failed", "hangs": "failed", "works": "passed"}


@pytest.mark.parametrize(("need", "verdict"), [("criu", "not allowed"), ("overlay", "failed")])
def test_only_what_the_survey_found_missing_excuses_a_failure(run, need, verdict):
    code = with_steps(f"with run.step('dump', 5, [{need!r}]): 1 / 0")

    assert run.climb(rung("a", code)) == {"a": verdict}


def test_conformance_lines_are_kept_as_they_are(run):
    case = {"case": "lock", "verdict": "observed", "steps": [{"code": 801}]}
    code = f"open({str(run.work.lines)!r}, 'a').write({json.dumps(case)!r} + '\\n{{\"half')"

    run.climb(rung("a", code))

    assert run.written["conformance"] == [case]


def test_a_long_log_keeps_both_ends(tmp_path):
    (log := tmp_path / "log").write_bytes(b"first" + bytes(2 * record.MAX_FILE) + b"last")

    record.trim(log)

    text = log.read_bytes()
    assert (text[:5], text[-4:]) == (b"first", b"last")
    assert len(text) <= record.MAX_FILE


DONOR = {"token": "t", "logits": ["b"], "first_prompt_at_start": ["a"], "first_prompt_now": ["a"]}


@pytest.mark.parametrize("change", [{"token": "u"}, {"logits": ["c"]}, {"first_prompt_now": ["c"]}])
def test_a_replica_must_be_the_donors_copy_with_its_logits(change):
    servers.require_same(DONOR, DONOR)
    with pytest.raises(Failure):
        servers.require_same(DONOR, DONOR | change)


def test_what_python_and_the_driver_need_from_other_filesystems_is_mounted():
    needed = map(Path, ["/usr", "/opt/torch/.venv", "/opt/torch/.venv/lib", "/etc/python"])
    points = ["/", "/proc", "/opt", "/usr/local/nvidia"]

    found = containers.outside_image(set(needed), points)

    assert found == [Path("/opt/torch/.venv"), Path("/usr/local/nvidia")]


@pytest.fixture
def made_up(tmp_path):
    """Writes a record that stays in the test's own folder."""

    def write(is_rehearsal=False, model="Made-up GPU"):
        results = record.Record(path := tmp_path / "in", is_rehearsal, ABOUT, [rungs.PRODUCT])
        facts = {"hardware": {"gpus": [{"model": model}] if model else []}}
        results.add(rungs.PRODUCT, {"facts": facts | {"versions": {"driver": "580.1"}}})
        for name, verdict in (("restore 1", "passed"), ("restore 2", "failed")):
            step = {"step": name, "verdict": verdict, "phases": {"criu": 1, "gpu": 2}}
            results.add(rungs.PRODUCT, step)
        results.mark(rungs.PRODUCT, record.Verdict.FAILED)
        return path

    return write


def fakes_model():
    source = (keep.REPO / "integration/standin/nvml.c").read_text()
    return source.partition("nvmlDeviceGetName")[2].split('"')[1]


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        ({"is_rehearsal": True}, "rehearsal"),
        ({"model": fakes_model()}, "fake"),
        ({"model": ""}, "no GPU"),
    ],
)
def test_only_a_run_on_a_real_gpu_is_kept(made_up, tmp_path, facts, why):
    with pytest.raises(ValueError, match=why):
        keep.add(made_up(**facts), "name", tmp_path)

    assert keep.load(tmp_path) == {}


def test_a_record_is_kept_unchanged_and_never_replaced(made_up, tmp_path):
    keep.add(source := made_up(), "name", tmp_path)

    assert (tmp_path / "name.json").read_bytes() == source.read_bytes()
    for name in ("name", "../name"):
        with pytest.raises(ValueError, match="NAME"):
            keep.add(source, name, tmp_path)


def test_the_table_shows_failures_and_times_only_what_passed(made_up):
    text = table.of({"name": json.loads(made_up().read_text())})

    assert "| GPU | 1 x Made-up GPU |" in text
    assert "| Rung 4 warmpod | Failed (restore 2) |" in text
    assert text.endswith("| name | 4 warmpod | restore 1 | 3.00 | criu 1.00, gpu 2.00 |")


def test_every_committed_record_is_from_a_real_gpu():
    assert [name for name, data in keep.load().items() if keep.objection(data)] == []


def test_the_manuals_table_is_what_the_records_give():
    page = keep.PAGE.read_text()

    assert page == table.placed(page, table.of(keep.load())), "run: make gpu-record"
