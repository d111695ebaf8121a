import json
import os
import re
import subprocess
import sys

import pytest

from warmpod.api.events import Event, Outcome, Reason
from warmpod.cli import forecast, main
from warmpod.cri_proxy.status.counters import Counters
from warmpod.lifecycle import history
from warmpod.lifecycle.plan import Pod
from warmpod.snapshot.host import Host


@pytest.fixture
def warmpod(node, tmp_path, monkeypatch, capsys):
    config = tmp_path / "config.toml"
    config.write_text(
        f'state_dir = "{node.state_dir}"\nrun_dir = "{node.run_dir}"\n'
        f'listen = "{tmp_path}/cri.sock"\ncontainerd = "{tmp_path}/containerd.sock"\n'
    )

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


COMMANDS = re.findall(r"^    (\w+)", main.parser().format_help(), re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(warmpod, command):
    assert f"example: warmpod {command}" in warmpod(command, "--help")[1]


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
        history.HistoryEntry(0, "server", Outcome(Event.RESTORED, "Restored")),
    )
    history.add(node, Pod("prod", "llm", "new"), history.HistoryEntry(0, "server", miss))

    (outcome,) = json.loads(warmpod("explain", "prod/llm", "--json")[1])["outcomes"]

    assert (outcome["reason"], outcome["differences"]) == ("WorkloadChanged", ["env A"])
    assert "belongs on the pod" in warmpod("explain", "prod/other")[0]


def test_wrong_config_is_refused_at_start(warmpod):
    warmpod.config.write_text("lisen = 1")

    assert (
        f"{warmpod.config}: unknown key 'lisen'. The nearest valid one is listen"
        in warmpod("serve")[0]
    )


def test_bash_completes_commands_and_their_flags(warmpod):
    script = warmpod("completion", "bash")[1]
    ask = 'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _shtab_warmpod; echo "${COMPREPLY[@]}"'

    def completed(*words):
        command = ["bash", "-c", f"{script}\n{ask}", "bash", "warmpod", *words]
        return subprocess.run(command, capture_output=True, text=True).stdout.split()

    assert completed("doc") == ["doctor"]
    assert completed("install", "--dr") == ["--dry-run"]


def test_forecast_names_what_an_upgrade_would_cost(warmpod, publish, monkeypatch):
    now = {"kernel": "6.8.0", "criu": "4.2", "driver": "580.1"}
    monkeypatch.setattr(forecast, "installed", lambda _: now)
    on_gpu = publish("1" * 32, Host("x86_64", (), "6.8.0", "4.2", ("H100",), "580.1"))
    on_cpu = publish("2" * 32, Host("x86_64", (), "6.8.0", "4.2"))
    older = publish("3" * 32, Host("x86_64", (), "6.5.0", "4.2"))

    def fates(*upgrade):
        rows = {
            row["id"]: row["fate"] for row in json.loads(warmpod("forecast", "--json", *upgrade)[1])
        }
        return [rows[snapshot.id] for snapshot in (on_gpu, on_cpu, older)]

    assert fates("--driver", "595.2") == ["stops-fitting", "still-fits", "already-unfit"]
    assert fates("--kernel", " 6.5.0") == ["stops-fitting", "stops-fitting", "fits-again"]
    assert fates("--criu", "4.2") == ["still-fits", "still-fits", "already-unfit"]
    text = warmpod("forecast", "--driver", "550.1")[1]
    assert f"{on_gpu.id}  prod/server  driver is 550.1, not 580.1" in text
    assert "1 of 3 snapshots would stop fitting" in text
    assert "No GPU pod could be captured again" in text
    assert "Give --driver, --kernel or --criu" in warmpod("forecast")[0]


@pytest.fixture
def busy_day(node):
    os.makedirs(node.run_dir)
    counters = Counters()
    restored = Outcome(Event.RESTORED, "", phases={"criu": 1, "memory": 2}, cold_start_seconds=33)
    for outcome in (*[restored] * 3, Outcome(Event.MISS, "", Reason.NO_SNAPSHOT)):
        counters.outcome(outcome)
    counters.save(node)


def test_status_adds_up_and_fails_while_no_proxy_answers(warmpod, publish, busy_day):
    found = publish()
    alone = json.loads(warmpod("status", "--json")[1])["disk"]["bytes"]
    os.link(found.layout.inputs, f"{found.layout.path}/shared")

    failure, text = warmpod("status", "--json")

    status = json.loads(text)
    assert "These checks failed: proxy" in failure
    assert (status["healthy"], status["hit_rate"], status["saved_seconds"]) == (False, 0.75, 90)
    assert status["disk"]["snapshots"]["ready"] == 1
    assert status["disk"]["bytes"] == alone >= 3000
    assert "75%: 3 of 4 starts" in warmpod("status")[1]


@pytest.mark.parametrize("command", ["ls", "status", "forecast --kernel 1"])
def test_tables_fit_a_terminal_of_80_columns(warmpod, publish, busy_day, monkeypatch, command):
    monkeypatch.setattr(forecast, "installed", lambda _: {})
    found = publish(namespace="n" * 63, container="c" * 63)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)

    text = re.sub(r"\x1b\[[0-9;]*m", "", warmpod(*command.split())[1])

    assert 60 < max(map(len, text.splitlines())) <= 80
    assert ("Hit rate" if command == "status" else found.id) in text
