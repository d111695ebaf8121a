"""A container's plan and state record, in every format, and the table of its phases."""

import os
import re
import shutil
from pathlib import Path

import pytest

from warmpod.api.events import Event, Outcome, Reason
from warmpod.lifecycle.plan import RestorePlan
from warmpod.lifecycle.state import (
    STARTING,
    TRANSITIONS,
    BadTransition,
    ContainerState,
    Phase,
)
from warmpod.lifecycle.state_dir import StateDir
from warmpod.shim.oci.runc import Launch, Runc, RuncError
from warmpod.shim.starting import rollback

SAMPLES = Path(__file__).parent / "samples"
ID = "c" * 64


def sample(name, node):
    shutil.copytree(SAMPLES / name, node.run_dir)
    return StateDir.of(node, ID)


def test_format_2_opens(node):
    folder = sample("run-2", node)

    plan, state = folder.read_plan(), folder.read_state()

    assert (type(plan), plan.snapshot) == (RestorePlan, state.snapshot)
    assert (state.phase, state.reports[0].outcome.event) == (Phase.VERIFYING, Event.RESTORED)


def test_diagram_in_the_manual_is_the_transition_table():
    page = (Path(__file__).parents[1] / "docs/dev/architecture.md").read_text()
    drawn = set(re.findall(r"^ *(\w+) --> (\w+)", page, re.MULTILINE))

    table = {(a.value, b.value) for a, targets in TRANSITIONS.items() for b in targets}
    assert drawn == table | {("Running", "Stopped")}


def test_move_that_the_table_lacks_is_refused():
    with pytest.raises(BadTransition, match="from Running to Verifying"):
        ContainerState(phase=Phase.RUNNING).committed(Outcome(Event.RESTORED, ""))


def test_only_the_first_to_end_an_operation_is_heard():
    first, second = (Outcome(Event.FALLBACK, who, Reason.INTERRUPTED) for who in "ab")

    state = ContainerState(phase=Phase.RESTORING).ended(STARTING, first).ended(STARTING, second)

    assert [report.outcome for report in state.reports] == [first]


def test_rollback_completes_a_restore_that_was_committed(node):
    """The worker died just after the write. Nothing here could undo a restore: there is no runc."""
    folder = sample("run-2", node)
    Path(folder.journal).touch()

    assert rollback.main(folder) == 0

    assert (os.path.exists(folder.restored), os.path.exists(folder.journal)) == (True, False)


def test_container_counts_as_stopped_only_if_the_runtime_has_no_record_of_it(node, tmp_path):
    runc = Runc(sample("run-2", node), Launch("false", ("--root", str(tmp_path), "create", ID)))
    assert runc.pid() == 0

    (tmp_path / ID).mkdir()

    for call in (runc.pid, runc.thaw):
        with pytest.raises(RuncError):
            call()
