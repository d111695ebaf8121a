import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod.api import annotations
from warmpod.api.annotations import Mode
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.snapshot.host import GpuSharing


def parse(snapshot="auto", **more):
    given = {"snapshot": snapshot, **{name.replace("_", "-"): v for name, v in more.items()}}
    return annotations.parse({f"warmpod.io/{name}": value for name, value in given.items()})


@pytest.mark.parametrize("word", ["auto", " AUTO\n", "true", "On", "enabled"])
def test_words_for_auto(word):
    assert parse(word).mode is Mode.AUTO


def test_off_or_absent_asks_for_nothing():
    assert parse("off", ready="nonsense") is None
    assert annotations.parse({"example.com/note": "warmpod.io/snapshot"}) is None


def test_gpu_sharing_is_declared_in_any_case_or_not_at_all():
    assert parse(gpu_sharing=" IPC\n").gpu_sharing is GpuSharing.IPC
    assert parse().gpu_sharing is None


def test_from_never_captures():
    assert parse(**{"from": "3f9a"}).mode is Mode.RESTORE


@pytest.mark.parametrize(
    ("text", "probe"),
    [
        ("http://:8000/health?deep=1", Probe(Protocol.HTTP, 8000, "/health?deep=1")),
        ("HTTPS://localhost:8443", Probe(Protocol.HTTPS, 8443, "/")),
        ("tcp://:6379", Probe(Protocol.TCP, 6379)),
        ("grpc://:8001/llm", Probe(Protocol.GRPC, 8001, "llm")),
        (" Control-Dir ", Probe(Protocol.CONTROL_DIR)),
    ],
)
def test_ready(text, probe):
    assert parse(ready=text).ready == probe


def test_hooks_are_requests_or_commands_with_a_timeout():
    request = parse(warmup='http://:80/v1 {"a": 1}', after_restore="timeout=5s exec sh -c 'a  b'")

    assert (request.warmup.method, request.warmup.body) == ("POST", '{"a": 1}')
    assert request.after_restore == Probe(Protocol.EXEC, command=("sh", "-c", "a  b"), timeout=5)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"snapshot": "restor"}, "the nearest is restore"),
        ({"gpu-sharing": "nccl"}, "it takes none or ipc"),
        ({"raedy": "tcp://:1"}, "the nearest is warmpod.io/ready"),
        ({"ready": "http://example.test:80/"}, "with no host"),
        ({"ready": "http://:80@example.test/"}, "with no host"),
        ({"ready": "tcp://:65536"}, "tcp://:8000"),
        ({"warmup": "GET http://example.test:80/"}, "no host"),
        ({"warmup": "exec 'unclosed"}, "exec COMMAND"),
        ({"after_restore": "timeout=10m exec true"}, "at most 60 s"),
        ({"ignore_paths": "logs"}, "absolute paths"),
        ({"ignore_env": ",".join(f"V{n}" for n in range(200))}, "more than 128"),
        ({"version": "v" * 20000}, "longer than 16384"),
        ({"snapshot": "capture", "from": "3f9a"}, "asks for a restore"),
    ],
)
def test_bad_annotation_says_what_is_allowed(given, words):
    with pytest.raises(SnapshotError) as caught:
        parse(**given)

    assert caught.value.reason is Reason.BAD_ANNOTATION
    assert words in caught.value.detail


@given(st.dictionaries(st.sampled_from(annotations.NAMES) | st.text(max_size=8), st.text()))
def test_any_text_is_taken_or_refused_in_one_printable_line(given):
    try:
        annotations.parse({f"warmpod.io/{name}": value for name, value in given.items()})
    except SnapshotError as refusal:
        assert refusal.detail.isprintable()


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), (" 5 m ", 300), ("1h30m", 5400)])
def test_idle_time_is_read_as_people_write_it(text, seconds):
    given = {"warmpod.io/snapshot": "auto", "warmpod.io/sleep-after": text}

    assert annotations.parse(given).sleep_after == seconds


@pytest.mark.parametrize("text", ["5", "0s", "-5m", "", "soon", "5m30", "1e9s", "31d", "1,5m"])
def test_bad_idle_time_is_named(text):
    with pytest.raises(SnapshotError, match=f"sleep-after cannot be '{text}'"):
        annotations.parse({"warmpod.io/snapshot": "auto", "warmpod.io/sleep-after": text})


def test_verify_is_refused_for_a_workload_that_waits_for_its_capture():
    given = {"snapshot": "auto", "verify": "exec true", "ready": "Control-Dir"}

    with pytest.raises(SnapshotError, match="remove one of the two"):
        annotations.parse({f"warmpod.io/{name}": value for name, value in given.items()})
