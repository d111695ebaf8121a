"""A container's plan and state record, in every format, and the table of its phases."""

import fcntl
import os
import re
import shutil
from pathlib import Path

import pytest

from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.settings import Floor, Settings
from warmpod.lifecycle import state_dir
from warmpod.lifecycle.plan import CapturePlan, ColdPlan, RestorePlan
from warmpod.lifecycle.state import (
    STARTING,
    TRANSITIONS,
    BadTransition,
    ContainerState,
    Phase,
    Undo,
)
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile
from warmpod.shim import rollback
from warmpod.shim.oci.runc import Launch, Runc, RuncError

SAMPLES = Path(__file__).parent / "samples"
ID = "c" * 64


def sample(name, node):
    shutil.copytree(SAMPLES / name, node.run_dir)
    return StateDir.of(node, ID)


def of_format_1(node, *markers, **changes):
    folder = sample("run-1", node)
    atomicfile.write(folder.plan, atomicfile.read(folder.plan, dict) | changes)
    for marker in ("launch.json", *markers):
        Path(folder.at(marker)).write_text("/store/made")
    return folder


def test_plan_of_format_1_opens_whole(node):
    plan = sample("run-1", node).read_plan()

    assert isinstance(plan, CapturePlan)
    assert plan.settings.store.min_free == Floor(0, 0.2)
    assert plan.container.health_check.port == 8000
    assert (plan.fingerprint.key["container"], plan.driver) == ("main", "580.0")
    assert plan.capture.tokens == ("/token/token",)


def test_flat_settings_of_format_1_keep_their_values(node):
    flat = {"capture_dump_timeout": 7, "gpu_driver_root": "/driver", "store_shared": "/share"}

    settings = of_format_1(node, settings=flat).read_plan().settings

    assert settings == Settings().changed(**flat) != Settings()


def test_plan_of_format_1_that_got_no_key_is_cold(node):
    folder = of_format_1(node, capture=None, key={}, workload="", host=None)

    assert isinstance(plan := folder.read_plan(), ColdPlan)
    assert (plan.fingerprint, folder.read_state().phase) == (None, Phase.RUNNING)


def test_marker_files_of_format_1_become_the_state_record(node):
    folder = of_format_1(node, "paused", "prepared", "captured", "released")

    folder.undone(Undo.THAW)

    assert folder.read_state() == ContainerState(
        phase=Phase.RUNNING, undo=frozenset({Undo.HOOKS}), snapshot="/store/made", is_released=True
    )


def test_restored_container_of_format_1_keeps_its_snapshot_in_use(node):
    folder = of_format_1(node, "restored", capture=None, restore="/store/old")

    state = folder.read_state()

    assert isinstance(folder.read_plan(), RestorePlan)
    assert (state.snapshot, state.restored_at > 0) == ("/store/old", True)


def test_format_2_opens(node):
    folder = sample("run-2", node)

    plan, state = folder.read_plan(), folder.read_state()

    assert (type(plan), plan.snapshot) == (RestorePlan, state.snapshot)
    assert (state.phase, state.reports[0].outcome.event) == (Phase.VERIFYING, Event.RESTORED)


def test_diagram_in_the_manual_is_the_transition_table():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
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


def test_stopped_process_inside_the_lock_does_not_hang_the_proxy(node, monkeypatch):
    folder = sample("run-2", node)
    monkeypatch.setattr(state_dir, "_LOCK_TRIES", 2)
    fcntl.flock(held := os.open(folder.path, os.O_RDONLY), fcntl.LOCK_EX)

    with pytest.raises(BlockingIOError):
        folder.move(Phase.RUNNING)
    os.close(held)


def test_container_counts_as_stopped_only_if_the_runtime_has_no_record_of_it(node, tmp_path):
    runc = Runc(sample("run-2", node), Launch("false", ("--root", str(tmp_path), "create", ID)))
    assert runc.pid() == 0

    (tmp_path / ID).mkdir()

    for call in (runc.pid, runc.thaw):
        with pytest.raises(RuncError):
            call()
