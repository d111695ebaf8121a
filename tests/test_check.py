import json
import subprocess
import sys

import pytest
import yaml

from warmpod.api.errors import WarmpodError
from warmpod.cli import manifests

DEPLOYMENT = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  template:
    metadata:
      annotations:
        warmpod.io/snapshot: auto
    spec:
      containers:
        - name: server
          env:
          startupProbe:
            httpGet: {port: 8000}
            initialDelaySeconds: 15
            periodSeconds: 10
"""
BLOCKED = f"""{DEPLOYMENT}\
          tty: true
          args: [--host, $(IP)]
          env: [{{name: IP, valueFrom: {{fieldRef: {{fieldPath: status.podIP}}}}}}]
      hostNetwork: true
"""
SERVICE = "apiVersion: v1\nkind: Service\nmetadata: {name: llm}\n"


def check(data, *arguments):
    data = data.encode() if isinstance(data, str) else data
    command = [sys.executable, "-m", "warmpod.cli", "check", *arguments]
    done = subprocess.run(command, input=data, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def remarks(data, grade):
    status, text, _ = check(data, "--json")
    found = [remark for review in json.loads(text) for remark in review["remarks"]]
    return status, {r["line"]: r["message"] for r in found if r["grade"] == grade}


def test_delays_are_listed_with_their_lines_and_block_nothing():
    status, delays = remarks(DEPLOYMENT, "delay")

    assert (status, list(delays)) == (0, [15, 16])
    assert "startupProbe.periodSeconds is 10" in delays[16]


def test_every_blocker_is_listed_with_its_line():
    status, blockers = remarks(BLOCKED, "blocker")

    assert (status, list(blockers)) == (1, [17, 18, 20])
    assert "hostNetwork" in blockers[20]


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("snapshot: auto", "snapshot: yes", 8, "Quote it"),
        ("snapshot: auto", "snapshots: auto", 8, "the nearest is warmpod.io/snapshot"),
        ("auto\n", "auto\n        warmpod.io/containers: sever\n", 9, "the nearest is server"),
        ("{name: llm}", "{name: llm, annotations: {warmpod.io/from: a}}", 3, "Move it"),
        ("env:", "resources: {limits: {nvidia.com/mig-1g.10gb: 1}}", 12, "a whole GPU"),
        ("startupProbe", "startupProbes", 11, "Nothing tells when the container is ready"),
    ],
)
def test_mistake_is_a_blocker_on_its_line(old, new, line, words):
    status, blockers = remarks(DEPLOYMENT.replace(old, new), "blocker")

    assert status == 1
    assert words in blockers[line]


def test_workload_without_the_annotation_counts_only_if_no_other_has_it():
    bare = BLOCKED.replace("warmpod.io/snapshot", "other")

    assert check(bare)[0] == 1
    status, text, _ = check(f"{bare}---\n{DEPLOYMENT}")
    assert (status, text.count("does not use warmpod")) == (0, 1)


AS_JSON = json.dumps(yaml.safe_load(BLOCKED), indent="\t")


@pytest.mark.parametrize(
    "data",
    [
        f"---\n# Source: empty.yaml\n---\n{SERVICE}---\n{BLOCKED}...\n---\n".encode(),
        BLOCKED.replace("\n", "\r\n").encode("utf-8-sig"),
        BLOCKED.encode("utf-16"),
        AS_JSON.encode(),
        f"[{AS_JSON}, null]".encode(),
        f'{{"apiVersion": "v1", "kind": "List", "items": [{AS_JSON}]}}'.encode(),
        BLOCKED.replace("      hostNetwork: true", "      <<: {hostNetwork: true}").encode(),
    ],
)
def test_manifest_reads_the_same_however_it_is_kept(data):
    (found,), (plain,) = (manifests.read(text, "f").templates for text in (data, BLOCKED.encode()))

    assert (found.kind, found.name, found.pod) == ("Deployment", "llm", plain.pod)


_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (DEPLOYMENT.replace("    spec:", "\tspec:"), "f:9: "),
        (DEPLOYMENT.replace("name: server", "name: {{ .Values.name }}"), "f:11: .*helm template"),
        ("\n" + "[" * 200 + "]" * 200, "f:2: nested more than"),
        ("\n" + "[" * 100_000, "f:2: .*nest"),
        (DEPLOYMENT.replace("env:", "env: &self [*self]"), "f:12: nested more than"),
        (_BOMB + DEPLOYMENT.replace("env:", "env: *a12"), "more than 20,000 values in a pod"),
        ("kind: Pod\n\0", "f:2: "),
        (DEPLOYMENT.replace("kind: Deployment\n", ""), "f:1: this object has no kind"),
        (DEPLOYMENT.replace("  template", "\ttemplate"), "f:5: .*not with tabs"),
        (DEPLOYMENT.replace("Version: ", "Version:\xa0"), "f:2: .*non-breaking space"),
        (f"```yaml\n{DEPLOYMENT}```\n", "f:1: .*Markdown fence"),
        ("Error: no such chart\n".replace(":", ""), "f:1: this is text"),
    ],
)
def test_broken_file_gets_its_name_and_line(text, words):
    with pytest.raises(WarmpodError, match=words):
        manifests.read(text.encode(), "f")


def test_wrong_type_gets_its_line_and_the_other_files_are_still_checked(tmp_path):
    (good := tmp_path / "good.yaml").write_text(DEPLOYMENT)

    status, text, errors = check(DEPLOYMENT.replace(": 10", ": 10s"), "-", str(good))

    assert status == 2
    assert "<stdin>:16: spec.containers[0].startupProbe.periodSeconds: expected `int`" in errors
    assert "nothing blocks server" in text


@pytest.mark.parametrize(
    "head",
    [
        "kind: ClusterServingRuntime\nmetadata: {name: vllm}",
        "kind: Pod\nmetadata: {name: test, annotations: {helm.sh/hook: test}}",
    ],
)
def test_part_of_a_pod_and_a_helm_hook_are_not_workloads(head):
    status, _, text = check(f"apiVersion: v1\n{head}\nspec: {{containers: [{{name: main}}]}}")

    assert (status, "has no pod template" in text) == (2, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "nothing was checked"),
        ("# only a comment\n---\n", "nothing was checked"),
        ("replicaCount: 1\n", ":1: this object has no kind"),
        (DEPLOYMENT.replace("\nspec:", "\nSpec:"), ":4: Spec must be written spec"),
        (DEPLOYMENT.replace("    spec:", "    Spec:"), ":9: Spec must be written spec"),
        (DEPLOYMENT.replace("kind: D", "kind: d"), "kind deployment must be written Deployment"),
        (DEPLOYMENT.replace("startupProbe", "startup_probe"), ":13: startup_probe must be"),
        (DEPLOYMENT.replace("annotations", "Annotations"), ":7: Annotations must be"),
        (DEPLOYMENT.replace("containers", "container"), "has no spec.template.spec.containers"),
        (BLOCKED + SERVICE, "has a second kind. Put a line of ---"),
        (BLOCKED + DEPLOYMENT, "has a second kind. Put a line of ---"),
    ],
)
def test_input_that_is_not_understood_never_passes(text, words):
    status, _, said = check(text)

    assert (status, words in said) == (2, True), said


def test_operators_template_has_a_caveat_and_an_object_without_one_does_not_pass():
    ray = DEPLOYMENT.replace("apps/v1", "ray.io/v1").replace("Deployment", "RayCluster")
    served = "apiVersion: kserve.io/v1\nkind: InferenceService\n"
    served += "spec: {predictor: {annotations: {warmpod.io/snapshot: auto}}}"

    status, caveats = remarks(ray, "caveat")

    assert (status, "An operator makes the pods of a RayCluster" in caveats[6]) == (0, True)
    status, blockers = remarks(f"{DEPLOYMENT}---\n{served}", "blocker")
    assert (status, "so it was not checked" in blockers[18]) == (1, True)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("[" + "1," * (4 << 20) + "]", id="a list of 8 MB"),
        pytest.param(
            "apiVersion: x/v1\nkind: X\na0: &a0 [1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(3000))
            + "spec: {template: {spec: {containers: *a3000}}}",
            id="deep aliases",
        ),
    ],
)
def test_input_past_a_limit_is_refused(text):
    status, _, said = check(text)

    assert (status, "more than" in said, "Traceback" in said) == (2, True, False)


@pytest.mark.parametrize("flag", ["", "--allow-gpu-metrics=false"])
def test_tritons_gpu_metrics_and_its_lack_of_the_agent_are_caveats(flag):
    _, text, _ = check(DEPLOYMENT.replace("env:", f"args: [tritonserver, '{flag}']"))

    assert ("GPU metrics" in text, "random-state" in text) == (not flag, True)


def test_escaped_emoji_in_json_is_read_and_printed_in_an_ascii_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    manifest = yaml.safe_load(DEPLOYMENT) | {"metadata": {"name": "llm-\N{LLAMA}"}}

    status, text, _ = check(json.dumps(manifest))

    assert (status, "nothing blocks server" in text) == (0, True)


@pytest.mark.parametrize("kind", ["Job", "CronJob"])
@pytest.mark.parametrize(
    ("fields", "is_blocked"),
    [
        ({}, False),
        ({"parallelism": None}, False),
        ({"parallelism": 1}, False),
        ({"parallelism": 2}, True),
        ({"parallelism": 2, "completionMode": "NonIndexed"}, True),
        ({"parallelism": 2, "completionMode": "Indexed"}, False),
    ],
)
def test_parallel_job_can_resume_only_with_an_index(kind, fields, is_blocked):
    pod = {"metadata": {"annotations": {"warmpod.io/resume": "auto"}}}
    job = {"template": pod | {"spec": {"containers": [{"name": "train"}]}}, **fields}
    spec = job if kind == "Job" else {"jobTemplate": {"spec": job}}
    manifest = {"apiVersion": "batch/v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}

    status, blockers = remarks(yaml.dump(manifest), "blocker")

    assert bool(status) == is_blocked
    assert ["completionMode: Indexed" in text for text in blockers.values()] == [True] * is_blocked


@pytest.mark.parametrize("value", ['"3"', "{a: 1}"])
def test_failure_threshold_that_is_no_number_is_named(value):
    status, _, complaint = check(f"{DEPLOYMENT}            failureThreshold: {value}\n")

    assert status and "failureThreshold" in complaint and "Traceback" not in complaint


@pytest.mark.parametrize("line", ["Parallelism: 4", "parallelism: one", "parallelism: '2'"])
def test_parallelism_that_kubernetes_would_refuse_is_named(line):
    job = DEPLOYMENT.replace("apps/v1", "batch/v1").replace("Deployment", "Job")

    status, _, complaint = check(f"{job}  {line}\n")

    assert status == 2 and "arallelism must be" in complaint
