"""A restored pod gets no traffic until it has given the source pod's answer."""

from contextlib import ExitStack

import pytest

from integration import cluster, expect, gpus
from integration.cluster import template
from integration.gpus import column, on_gpus
from integration.standin import build


def verified(hook):
    return {**cluster.AUTO, "warmpod.io/verify": hook}


def message(pod, reason):
    return pod.event(reason)["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "left_out"),
    [
        ("http://:8000/answer", "id, time"),
        ("python __main__:answer", "id, time"),
        ("exec sh -c 'date +%s; hostname; cat /data/result'", "line 1"),
    ],
)
def test_restored_pod_must_give_the_same_answer_but_for_ids_times_and_its_name(
    namespace, shared, hook, left_out
):
    inside, folder = shared
    (folder / "result").write_text("right")
    annotations = {**verified(hook), "warmpod.io/ignore-paths": "/data"}
    # Outside a request, asking for the name counts as keeping it.
    annotations |= {"warmpod.io/accept": "own-name"} if hook.startswith("python") else {}
    volumes = [("/data", cluster.host_path(inside))]
    pod = template("answering", annotations=annotations, volumes=volumes)

    donor, replica = expect.cloned(namespace, pod)
    (folder / "result").write_text("wrong")
    cold = expect.fell_back(namespace.start(pod), "AnswerDiffers", 'is "wrong" and was "right"')

    assert f"two answers differed: {left_out}." in message(donor, "SnapshotCaptured")
    assert "It gave the source pod's answer" in message(replica, "SnapshotRestored")
    if "answer" in hook:
        # Twice before the pause, and once in this pod.
        assert replica.get("/times_asked") == 3
    assert cold.get("/birth") != donor.get("/birth")


def test_port_is_closed_while_the_answer_is_awaited(namespace, shared):
    inside, folder = shared
    script = "echo $IP >/data/asked; while [ -e /data/hold ]; do sleep 0.1; done; echo 3"
    annotations = {**verified(f"exec sh -c '{script}'"), "warmpod.io/ignore-paths": "/data"}
    volumes, env = [("/data", cluster.host_path(inside))], {"IP": cluster.field("status.podIP")}
    pod = template("answering", annotations=annotations, volumes=volumes, env=env)
    expect.captured(namespace.start(pod))
    (folder / "asked").write_text("")
    (folder / "hold").touch()
    replica = namespace.start(pod)
    address = cluster.wait_for((folder / "asked").read_text, replica.story).strip()

    with pytest.raises(ConnectionRefusedError):
        cluster.connect(address, cluster.PORT)

    (folder / "hold").unlink()
    assert expect.restored(replica).addresses[0] == address


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("exec date +%s", "nothing is left to compare"),
        ("exec true", "nothing is left to compare in the answer to warmpod.io/verify: it is empty"),
        ("exec cat /dev/zero", "its answer is larger than 1"),
        ("http://:8000/long", "its answer is larger than 1"),
        ("python __main__:long", "more than 50,000 characters"),
        ("python builtins:object", "return JSON's types"),
        ("http://:8000/absent", "HTTP status 500"),
    ],
)
def test_hook_that_can_check_nothing_skips_the_capture(namespace, hook, words):
    pod = namespace.start(template("answering", annotations=verified(hook)))

    expect.not_captured(pod, "HookFailed", words)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("has_custom_storage", [False, True])
def test_one_changed_byte_of_gpu_memory_is_caught(namespace, driver_faults, has_custom_storage):
    env = {"MEBIBYTES": "8", "USES": "random"}
    plain, checked = (
        on_gpus(env=env),
        on_gpus(env=env, annotations=verified("http://:8000/digests")),
    )
    with ExitStack() as stack:
        if has_custom_storage:
            gpus.install_driver(build.WITH_CUSTOM_STORAGE)
            stack.enter_context(cluster.configured("warmpod", gpu={"custom_storage": True}))
        donors = list(map(expect.captured, namespace.start_all([plain, checked])))
        (driver_faults / "restore-corrupts").touch()

        unchecked, caught = namespace.start_all([plain, checked])

        # Nothing else notices the fault.
        assert column(expect.restored(unchecked), "bytes") != column(donors[0], "bytes")
        expect.fell_back(caught, "AnswerDiffers", "[0] is ", "stays in use")
        assert caught.get("/birth") != donors[1].get("/birth")


def test_source_pod_that_comes_back_from_its_pause_wrong_is_restarted(namespace, driver_faults):
    (driver_faults / "restore-corrupts").touch()
    pod = namespace.start(on_gpus(annotations=verified("http://:8000/digests")))

    said = message(pod, "SnapshotNotCaptured")

    assert "AnswerDiffers" in said and "was killed" in said
    (driver_faults / "restore-corrupts").unlink()
    assert pod.ready(restarts=1).get("/digests")
