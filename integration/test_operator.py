"""What an operator looks at, with the real promtool, helm and API server."""

import json
import re
import shutil
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from integration import cluster, expect, gpus
from integration.machine import software
from integration.node import paths

CHART = paths.REPO / "configs/chart"
MONITORING = paths.REPO / "configs/monitoring"
IMAGE = "--set=image.repository=warmpod.test/warmpod"
CRUN_STATE = ("crun", "--root", "/run/containerd/runc/k8s.io", "state")
# The real crun, whose CRIU is then given an option that it does not know.
SPOILER = """#!/bin/sh
for id; do :; done
case " $* " in *" restore "*) echo no-such-option >>/run/warmpod/containers/$id/criu.conf;; esac
exec /usr/bin/crun "$@"
"""
CRUN = """
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{}]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{}" }}
"""


def tool(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scrape():
    return cluster.get("127.0.0.1", "/metrics", 9478)


def total(name, **labels):
    samples = (s for family in text_string_to_metric_families(scrape()) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and s.labels.items() >= labels.items())


def doctor(*before):
    done = cluster.run(*before, "warmpod", "doctor", "--json", check=False)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
def test_a_restore_shows_in_status_metrics_and_the_forecast(namespace):
    before = cluster.warmpod_json("status")

    expect.cloned(namespace, cluster.template("plain"))

    after = cluster.warmpod_json("status")
    assert [after[name] - before[name] for name in ("starts", "restored", "captured")] == [2, 1, 1]
    assert total("warmpod_outcomes_total", event="SnapshotRestored") == after["restored"]
    assert total("warmpod_phase_seconds_count", action="restore", phase="criu") >= 1
    cluster.wait_for(lambda: "warmpod_workload_ready_seconds{" in scrape(), "a time to Ready")
    (snapshot,) = namespace.snapshots()
    assert total("warmpod_snapshot_bytes_total", action="restore") >= snapshot["bytes"]
    assert "pod-0" not in scrape()
    tool(software.promtool(), "check", "metrics", stdin=scrape())
    asked = [expression for _, expression in panels()] + [(MONITORING / "alerts.yaml").read_text()]
    assert set(re.findall(r"warmpod_\w+", " ".join(asked))) <= set(re.findall(r"\w+", scrape()))
    for upgrade, fate in (("--criu=9.0", "stops-fitting"), ("--driver=999.1", "still-fits")):
        fates = {row["id"]: row["fate"] for row in cluster.warmpod_json("forecast", upgrade)}
        assert fates[snapshot["id"]] == fate


def panels():
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    return [(p["title"], target["expr"]) for p in dashboard["panels"] for target in p["targets"]]


def test_promtool_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    rules = [{"alert": title, "expr": re.sub(r"\$__\w+", "5m", text)} for title, text in panels()]
    (tmp_path / "panels.yaml").write_text(json.dumps({"groups": [{"name": "p", "rules": rules}]}))

    tool(software.promtool(), "check", "rules", "--lint=none", tmp_path / "panels.yaml")
    tool(software.promtool(), "check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")


def test_each_alert_fires_on_its_trouble_and_not_before(tmp_path):
    latency = 'warmpod_cri_proxy_seconds_bucket{method="ListContainers",le="%s"}'
    outcomes = 'warmpod_outcomes_total{event="%s",reason="DumpFailed"}'
    series = {
        'up{job="warmpod"}': "1x30 0x30",
        "warmpod_containerd_up": "1x30 0x30",
        "warmpod_config_ok": "1x30 0x30",
        'process_start_time_seconds{job="warmpod"}': "0x30 1+1x30",
        outcomes % "SnapshotFallback": "0x30 1+1x30",
        outcomes % "SnapshotNotCaptured": "0x30 1+1x30",
        'warmpod_outcomes_total{reason="StoreUnavailable"}': "0x30 1+1x30",
        "warmpod_store_free_bytes": "9x30 1x30",
        "warmpod_store_min_free_bytes": "5x61",
        latency % "0.05": "0+9x30 270x30",
        latency % "0.25": "0+9x61",
        latency % "+Inf": "0+9x61",
    }
    (group,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    firing = [
        {
            "expr": 'count(ALERTS{alertstate="firing"}) or vector(0)',
            "eval_time": time,
            "exp_samples": [{"labels": "{}", "value": count}],
        }
        for time, count in (("29m", 0), ("60m", len(group["rules"])))
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": firing}
    suite = {"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [case]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))

    assert "SUCCESS" in tool(software.promtool(), "test", "rules", tmp_path / "suite.yaml")


@pytest.mark.parametrize(
    "values",
    [
        [],
        ["--set=keySecret=key,state=absent,maxUnavailable=10%,startupTaint="],
        [
            "--set=store.url=s3://b/p,store.secret=s,store.tokenAudience=sts,store.env.AWS_ROLE_ARN=b"
        ],
    ],
)
def test_api_server_accepts_the_chart_whose_pod_gets_no_usual_token(values):
    tool(software.helm(), "lint", "--strict", CHART, IMAGE, *values)

    rendered = tool(software.helm(), "template", "warmpod", CHART, IMAGE, *values)

    cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=rendered)
    (only,) = (each for each in yaml.safe_load_all(rendered) if each["kind"] == "DaemonSet")
    assert only["spec"]["template"]["spec"]["automountServiceAccountToken"] is False


def test_doctor_passes_a_sound_node_and_leaves_nothing_behind():
    gpus.offer()

    status, findings = doctor()

    assert (status, [item for item in findings if item["verdict"] == "fail"]) == (0, [])
    details = "\n".join(item["detail"] for item in findings)
    assert details.count("captured and restored a container") == 2
    assert re.search(r"\d x .*, driver \d+", details)
    assert not list(cluster.path("/run").glob("warmpod-trial-*"))
    assert cluster.matching("-f", "out/remembered") == []


@pytest.mark.slow
def test_doctor_shows_why_the_runtime_cannot_start_a_container():
    with cluster.runc_after('case " $* " in *" run "*) echo it has no room >&2; exit 1;; esac'):
        status, findings = doctor()

    failures = {item["detail"] for item in findings if item["verdict"] == "fail"}
    assert (status, failures) == (1, {"it has no room"})


def test_doctor_finds_a_criu_that_has_the_right_version_and_does_not_work(shared):
    inside, folder = shared
    (folder / "criu").write_text('#!/bin/sh\n[ "$1" = --version ] && echo Version: 4.2\n')
    (folder / "criu").chmod(0o755)

    status, findings = doctor("env", f"PATH={inside}:{paths.INSIDE_ENV['PATH']}")

    failed = [item for item in findings if item["verdict"] == "fail"]
    assert (status, {item["check"] for item in failed}) == (1, {"runtime"})
    assert all("the dump failed" in item["detail"] and item["fix"] for item in failed)


@pytest.mark.slow
def test_doctor_tries_the_shared_store_and_its_key(shared):
    inside, folder = shared
    config = f'store.shared = "{inside}/store"\nsecurity.key_file = "{inside}/key"\n'
    (folder / "config.toml").write_text(config)
    (folder / "store").mkdir()

    def finding():
        done = cluster.run(
            "warmpod", "doctor", "--json", f"--config={inside}/config.toml", check=False
        )
        return next(item for item in json.loads(done.stdout) if item["check"] == "shared store")

    assert "there is no key" in finding()["detail"]
    cluster.run("warmpod", "key", "new", f"--config={inside}/config.toml")
    assert finding()["verdict"] == "ok"


@pytest.fixture
def crun():
    for library in software.libcriu().glob("usr/lib/*/libcriu.so.2"):
        shutil.copy(library, cluster.path(f"/usr/lib/{library.parent.name}"))
    ours, theirs = map(cluster.path, (cluster.CONFIGS["warmpod"], "/etc/containerd/config.toml"))
    usual = ours.read_text(), theirs.read_text()
    wrapper = "/var/lib/warmpod/bin/crun"

    def configure(for_warmpod, for_containerd):
        ours.write_text(for_warmpod)
        cluster.restart("warmpod")
        cluster.wait_for(cluster.path(wrapper).exists, "the wrapper")
        theirs.write_text(for_containerd)
        cluster.restart("containerd")
        cluster.wait_for(lambda: not cluster.run("warmpod", "status", check=False).returncode, "it")

    handlers = CRUN.format("crun", "crun") + CRUN.format("warmpod-crun", wrapper)
    configure(usual[0].replace('["runc",', '["runc", "crun",'), usual[1] + handlers)
    yield
    cluster.kubectl("delete", "pods", "--all-namespaces", "--selector=runtime=crun")
    configure(*usual)


@pytest.mark.slow
def test_crun_captures_restores_and_falls_back(namespace, crun):
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "crun"}
    namespace.apply({**kind, "metadata": {"name": "crun"}})
    template = cluster.template("plain", pod={"runtimeClassName": "crun"})
    template["metadata"]["labels"] = {"runtime": "crun"}

    _, replica = expect.cloned(namespace, template)

    assert replica.execute("cat", "/proc/sys/kernel/hostname") == f"{replica.name}\n"
    pid = json.loads(cluster.run(*CRUN_STATE, replica.container_id).stdout)["pid"]
    groups = cluster.run("cat", f"/proc/{pid}/cgroup").stdout.splitlines()
    assert [line for line in groups if not line.endswith(replica.container_id)] == []
    status, findings = doctor()
    assert status == 0, json.dumps(findings)

    (spoiler := cluster.path("/usr/local/bin/crun")).write_text(SPOILER)
    spoiler.chmod(0o755)
    try:
        cold = expect.fell_back(namespace.start(template), "RestoreFailed")
    finally:
        spoiler.unlink()
    assert "Failed" not in [event["reason"] for event in cold.events(None)], cold.story()
