import json
import sys

import pytest

from cli import main
from warmpod import history
from warmpod.plan import Pod
from warmpod.reasons import Event, Outcome, Reason


@pytest.fixture
def warmpod(node, tmp_path, monkeypatch, capsys):
    config = tmp_path / "config.toml"
    config.write_text(f'state_dir = "{node.state_dir}"\nrun_dir = "{node.run_dir}"\n')

    def run(*arguments):
        """Returns the exit status or message, and what was printed."""
        monkeypatch.setattr(sys, "argv", ["warmpod", "--config", str(config), *arguments])
        try:
            main.main()
        except SystemExit as end:
            return end.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    run.config = config
    return run


@pytest.mark.parametrize("command", ["serve", "ls", "inspect", "explain", "rm"])
def test_help_has_an_example(warmpod, command):
    assert f"example: warmpod {command} " in warmpod(command, "--help")[1]


def test_ls_json_has_the_promised_fields(warmpod, publish):
    assert warmpod("ls", "--json") == (0, "[]\n")
    found = publish()

    (listed,) = json.loads(warmpod("ls", "--json")[1])

    promised = {"id": found.id, "namespace": "prod", "container": "server", "state": "ready"}
    assert listed.items() >= (promised | {"bytes": 3000, "path": found.layout.path}).items()


def test_damaged_snapshot_can_be_listed_inspected_and_removed(warmpod, publish, store):
    found = publish()
    with open(found.layout.manifest, "w") as manifest:
        manifest.write("{")

    assert "damaged" in warmpod("ls")[1]
    assert "manifest.json cannot be read" in warmpod("inspect", found.id)[1]
    assert warmpod("rm", found.id[:5].upper()) == (0, f"Removed {found.id}\n")
    assert store.find() == []


def test_rm_with_one_wrong_id_removes_nothing(warmpod, publish, store):
    found = publish()

    assert "There is no snapshot 'zz'" in warmpod("rm", found.id, "zz")[0]
    assert warmpod("rm", "")[0]
    assert store.find() == [found]


def test_text_from_a_pod_stays_text(warmpod, publish):
    found = publish(**{"env [red]\x1b[2J": "hmac:1"})

    assert r"env [red]\x1b[2J" in warmpod("inspect", found.id)[1]


def test_explain_tells_of_the_latest_pod_of_that_name(warmpod, node):
    miss = Outcome(
        Event.MISS, "it differs", Reason.WORKLOAD_CHANGED, "3f9a", differences=("env A",)
    )
    history.add(
        node,
        Pod("prod", "llm", "old"),
        history.Entry(0, "server", Outcome(Event.RESTORED, "Restored")),
    )
    history.add(node, Pod("prod", "llm", "new"), history.Entry(0, "server", miss))

    (outcome,) = json.loads(warmpod("explain", "prod/llm", "--json")[1])["outcomes"]

    assert (outcome["reason"], outcome["differences"]) == ("WorkloadChanged", ["env A"])
    assert "belongs on the pod" in warmpod("explain", "prod/other")[0]


def test_wrong_config_is_refused_at_start(warmpod):
    warmpod.config.write_text("lisen = 1")

    assert (
        f"{warmpod.config}: unknown key 'lisen'. The nearest valid one is listen"
        in warmpod("serve")[0]
    )
