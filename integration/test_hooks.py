"""Workloads that take part in their capture."""

import pytest

from integration import cluster, expect
from integration.cluster import template


def annotated(**more):
    named = {f"warmpod.io/{name.replace('_', '-')}": value for name, value in more.items()}
    return template("cooperative", annotations={**cluster.AUTO, **named})


def test_control_directory_is_answered_after_a_capture_a_restore_and_neither(namespace):
    donor, replica = expect.cloned(namespace, annotated(ready="control-dir"))
    cold = expect.missed(
        namespace.start(annotated(ready="control-dir", snapshot="restore", version="2"))
    )

    for pod in (donor, replica, cold):
        assert pod.get("/history") == [f"released in {pod.name}"]


@pytest.mark.slow
def test_control_directory_is_answered_after_a_failed_capture(namespace):
    pod = namespace.start(annotated(ready="control-dir", warmup="exec false"))

    assert expect.not_captured(pod, "HookFailed").get("/history") == [f"released in {pod.name}"]


def test_hooks_run_around_a_capture_and_after_each_restore(namespace):
    pod = annotated(
        warmup="http://:8000/hook?name=warmup",
        before_capture="exec sh -c 'echo prepared > /tmp/note'",
        after_restore="timeout=5s GET http://:8000/hook?name=after",
    )

    donor, replica = expect.cloned(namespace, pod)

    for clone in (donor, replica):
        assert clone.get("/history") == [f"warmup in {donor.name}", f"after in {clone.name}"]
        assert clone.get("/read?path=/tmp/note") == "prepared\n"


@pytest.mark.slow
def test_after_restore_command_runs_in_the_replica(namespace):
    _, replica = expect.cloned(
        namespace, annotated(after_restore="exec sh -c 'hostname > /tmp/note'")
    )

    assert replica.get("/read?path=/tmp/note") == f"{replica.name}\n"


def test_after_restore_hook_that_times_out_gives_a_cold_start(namespace):
    pod = annotated(after_restore="timeout=1s exec sleep 60")
    donor = expect.captured(namespace.start(pod))

    cold = expect.fell_back(namespace.start(pod), "HookFailed", "within 1 s", "stays in use")

    assert cold.get("/birth") != donor.get("/birth")


def test_python_callbacks_run_around_a_capture_and_after_each_restore(namespace):
    pod = annotated(before_capture="python __main__:prepare", after_restore="python __main__:renew")

    donor, replica = expect.cloned(namespace, pod)

    for clone in (donor, replica):
        assert clone.get("/history") == [f"prepared in {donor.name}", f"renewed in {clone.name}"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("python __main__:complain", "OSError: no database"),
        ("timeout=1s python __main__:dawdle", "within 1 s"),
        ("python absent:prepare", "has imported that function"),
    ],
)
def test_python_callback_that_fails_skips_the_capture(namespace, hook, words):
    pod = namespace.start(annotated(before_capture=hook, after_restore="python __main__:renew"))

    expect.not_captured(pod, "HookFailed", words)

    assert pod.get("/history") == [f"renewed in {pod.name}"]


@pytest.mark.slow
def test_donor_is_told_to_go_on_when_its_capture_is_killed(namespace, slow_dumps):
    pod = namespace.start(
        annotated(before_capture="python __main__:prepare", after_restore="python __main__:renew")
    )
    cluster.wait_for(slow_dumps.exists, "the dump")

    cluster.run("kill", "-9", cluster.shim_pid("capture", pod.container_id))

    cluster.wait_for(lambda: len(pod.get("/history")) == 2, "the second hook")
    assert pod.get("/history") == [f"prepared in {pod.name}", f"renewed in {pod.name}"]
