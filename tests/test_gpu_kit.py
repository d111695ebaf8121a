"""The GPU kit's deadline, results and records. `make gpu-rehearsal` tests its stages."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from integration.conformance import table as conformance
from integration.gpu_kit import containers, keep, layout, record, servers, stages, table
from integration.gpu_kit.runner import Runner, Stage
from integration.gpu_kit.steps import Failure
from warmpod.linux import procfs

ABOUT = {"commit": "0" * 40, "has_uncommitted_changes": False}
HANG = "import time; time.sleep(60)"


class Run:
    """A real runner, whose stages are snippets of Python."""

    def __init__(self, top):
        self.work, self.path, self.log = layout.Work(top), top / "record.json", top / "log"
        self.left_behind = []

    def run_all(self, *steps):
        self.record = record.Record(self.path, True, ABOUT, [step.name for step in steps])
        self.record.update(machine={"obstacles": {"criu": "the kernel has none"}})
        self.runner = Runner(self.record, self.work, self.log, lambda: self.left_behind)
        self.runner.run_all(steps)
        self.written = json.loads(self.path.read_text())
        return {name: stage["verdict"] for name, stage in self.written["stages"].items()}

    def steps(self, stage):
        return {step["step"]: step["verdict"] for step in self.written["stages"][stage]["steps"]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv(layout.WORK_VARIABLE, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(keep.REPO))
    return Run(tmp_path)


def stage(name, code="", most=20):
    return Stage(name, lambda seconds, _: [sys.executable, "-c", code, str(seconds)], most)


def with_steps(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    return f"import time\nfrom integration.gpu_kit import steps\ndef go(run):\n{body}steps.run(go)"


def test_a_run_passes_when_every_stage_does(run):
    assert run.run_all(stage("a"), stage("b")) == {"a": "passed", "b": "passed"}
    assert run.record.has_passed()


@pytest.mark.parametrize(
    ("first", "verdict"),
    [
        (stage("a", "exit(1)"), "failed"),
        (stage("a", "exit(77)"), "not allowed"),
        (stage("a", HANG, most=0.2), "timed out"),
        (stage("a", most=0), "no time left"),
        (Stage("a", lambda *_: ["/no/such/program"], 1), "failed"),
        (stage("a", with_steps("pass")), "failed"),
    ],
)
def test_any_other_end_is_recorded_and_fails_the_run_but_the_next_stage_runs(run, first, verdict):
    assert run.run_all(first, stage("b")) == {"a": verdict, "b": "passed"}
    assert not run.record.has_passed()


def test_a_process_that_is_left_behind_fails_the_run(run):
    run.left_behind = ["process 5"]

    assert run.run_all(stage("a")) == {"a": "passed"}
    assert not run.record.has_passed()


def test_the_deadline_ends_a_hung_stage_with_its_children(run):
    code = f"import os; print(os.fork() or '', flush=True); {HANG}"
    started = time.monotonic()

    verdicts = run.run_all(stage("a", code, most=1), stage("b", most=0))

    assert verdicts == {"a": "timed out", "b": "no time left"}
    (child,) = filter(str.isdigit, run.log.read_text().split())
    while procfs.is_alive(int(child)):
        assert time.monotonic() - started < 10


def test_a_stage_gets_the_time_that_earlier_ones_have_left(run):
    has_more = "import sys; exit(float(sys.argv[1]) < 50)"

    assert run.run_all(stage("a", most=100), stage("b", has_more, most=1))["b"] == "passed"


def planned(*chosen, risky=()):
    return stages.of(Path("kit"), layout.Work("work"), chosen, risky)


def test_default_stages_fit_the_time_and_warmpods_own_is_the_first_test():
    usual = planned(*stages.DEFAULT)

    assert sum(each.seconds for each in usual) <= stages.USUAL_SECONDS
    assert [each.name for each in usual] == ["unpack", "survey", "model", *stages.DEFAULT]
    assert stages.DEFAULT[0] == "warmpod"


@pytest.mark.parametrize("name", stages.CHOICES)
def test_any_stage_runs_alone_with_only_what_it_needs(name):
    model = [] if name == "driver" else ["model"]

    assert [each.name for each in planned(name)] == ["unpack", "survey", *model, name]


def test_a_case_that_may_hang_the_driver_runs_only_if_it_is_named():
    def cases(*chosen, **risky):
        data = {"machine": {}, "rehearsal": False}
        lines = [each.command(10, data) for each in planned(*chosen, **risky)]
        names = [word.removeprefix("--case=") for word in lines[-1] if "--case" in str(word)]
        return {case.name for case in conformance.chosen(names)}

    risky = {case.name for case in conformance.CASES if case.is_risky}

    assert "risky" not in [each.name for each in planned(*stages.CHOICES)]
    assert {"managed memory", "a restore onto a full GPU", "exported memory"} <= risky
    assert cases("driver") == {case.name for case in conformance.CASES} - risky
    assert cases(risky=["managed memory"]) == {"managed memory"}


def test_the_workload_gets_the_variables_that_the_adapter_sets():
    with mock.patch.object(sys, "path", [str(keep.REPO / "warmpod/guest"), *sys.path]):
        import warmpod_adapters as adapters

    assert adapters._WITH_GPUS | dict.fromkeys(adapters.NCCL, "0") == servers.ADAPTERS_VARIABLES


@pytest.mark.parametrize(
    ("size", "seconds", "words"),
    [
        (16.1e9, 4.5, "16.10 GB; met, with 4.50 s against 5 s"),
        (16.1e9, 5.5, "16.10 GB; missed, with 5.50 s against 5 s"),
        (8e9, 2, "8.00 GB, where 16.00 GB were wanted; not measured, because it is for 16 GB"),
    ],
)
def test_the_target_is_judged_only_at_its_own_size(size, seconds, words):
    step = {"step": record.TARGET_STEP, "verdict": "passed", "phases": {"memory": seconds}}
    machine = {"model": "layers", "weights": size, "wanted_weights": record.TARGET_BYTES}
    data = {"rehearsal": False, "machine": machine, "stages": {stages.PRODUCT: {"steps": [step]}}}

    assert f"{record.weights(data)}; {record.against_target(data)}" == words


def test_steps_reach_the_file_while_their_stage_still_runs(run):
    wait = f"while 'first' not in open({str(run.path)!r}).read(): time.sleep(0.01)"

    verdicts = run.run_all(stage("a", with_steps("with run.step('first', 5): pass", wait), most=10))

    assert verdicts == {"a": "passed"}


def test_a_step_that_fails_or_hangs_does_not_stop_the_next(run):
    code = with_steps(
        "with run.step('fails', 5): 1 / 0",
        "with run.step('hangs', 0.1): time.sleep(60)",
        "with run.step('works', 5): pass",
    )

    assert run.run_all(stage("a", code)) == {"a": "failed"}
    assert run.steps("a") == {"fails": "failed", "hangs": "failed", "works": "passed"}


@pytest.mark.parametrize(("need", "verdict"), [("criu", "not allowed"), ("overlay", "failed")])
def test_only_what_the_survey_found_missing_excuses_a_failure(run, need, verdict):
    code = with_steps(f"with run.step('dump', 5, [{need!r}]): 1 / 0")

    assert run.run_all(stage("a", code)) == {"a": verdict}


def test_conformance_lines_are_kept_as_they_are(run):
    case = {"case": "lock", "verdict": "observed", "steps": [{"code": 801}]}
    code = f"open({str(run.work.lines)!r}, 'a').write({json.dumps(case)!r} + '\\n{{\"half')"

    run.run_all(stage("a", code))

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
        results = record.Record(path := tmp_path / "in", is_rehearsal, ABOUT, [stages.PRODUCT])
        facts = {"hardware": {"gpus": [{"model": model}] if model else []}}
        results.add(stages.PRODUCT, {"facts": facts | {"versions": {"driver": "580.1"}}})
        for name, verdict in (("restore 1", "passed"), ("restore 2", "failed")):
            step = {"step": name, "verdict": verdict, "phases": {"criu": 1, "gpu": 2}}
            results.add(stages.PRODUCT, step)
        results.mark(stages.PRODUCT, record.Verdict.FAILED)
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
    assert "| Stage warmpod | Failed (restore 2) |" in text
    assert text.endswith("| name | warmpod | restore 1 | 3.00 | criu 1.00, gpu 2.00 |")


def test_every_committed_record_is_from_a_real_gpu():
    assert [name for name, data in keep.load().items() if keep.objection(data)] == []


def test_the_manuals_table_is_what_the_records_give():
    page = keep.PAGE.read_text()

    assert page == table.placed(page, table.of(keep.load())), "run: make gpu-record"
