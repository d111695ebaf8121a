"""`warmpod serve` as a process, in front of a gRPC server that records what reaches it."""

import http.client
import json
import os
import queue
import re
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.forward import LIMITS, RUNTIME, UNARY

# Fields that warmpod does not know, out of order, one of them not UTF-8.
UNKNOWN = b"\xfa\x3f\x02\xff\xfe\x98\x06\x01"


class Recorder(grpc.GenericRpcHandler):
    def __init__(self):
        self.calls, self.cancelled = queue.Queue(), threading.Event()
        self.refusals = {}

    def service(self, details):
        def handle(requests, context):
            metadata = dict(context.invocation_metadata())
            context.send_initial_metadata([("first", "1")])
            context.set_trailing_metadata([("last-bin", b"\xff")])
            for request in requests:
                self.calls.put((details.method, request, metadata, context.time_remaining()))
                if refusal := self.refusals.pop(details.method, None):
                    context.abort(*refusal)
                if request == b"fail":
                    context.abort(grpc.StatusCode.NOT_FOUND, "no such thing: é")
                if request == b"hang":
                    context.add_callback(self.cancelled.set)
                    self.cancelled.wait(20)
                yield request

        return grpc.stream_stream_rpc_method_handler(handle)


def warmpod(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "warmpod.cli", *arguments], text=True, **options)


class Bench:
    """A config and a backend. With `activated`, this holds the socket as systemd would."""

    def __init__(self, top, activated):
        self.top, self.recorder, self.processes = Path(top), Recorder(), []
        self.start_backend()
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        self.config, self.log = self.top / "config.toml", self.top / "log"
        self.config.write_text(
            f'listen = "{top}/cri.sock"\ncontainerd = "{top}/backend.sock"\n'
            f'state_dir = "{top}/state"\nrun_dir = "{top}/run"\nlog_format = "json"\n'
            'kubernetes.kubeconfig = ""\ngpu.resident_helper = false\n'
            f'metrics.listen = "127.0.0.1:{self.port}"\n'
        )
        self.listener = activated and socket.create_server(f"{top}/cri.sock", family=socket.AF_UNIX)
        self.channel = None

    def start_backend(self):
        self.backend = grpc.server(ThreadPoolExecutor(4), [self.recorder], options=LIMITS)
        self.backend.add_insecure_port(f"unix:{self.top}/backend.sock")
        self.backend.start()

    def connect(self):
        if self.channel:
            self.channel.close()
        options = [*LIMITS, ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(f"unix:{self.top}/cri.sock", options)
        return self.channel

    def launch(self, *arguments, **variables):
        command = [
            sys.executable,
            "-m",
            "warmpod.cli",
            "serve",
            "--config",
            self.config,
            *arguments,
        ]
        if self.listener:
            script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'
            command = ["sh", "-c", script, "sh", *command]
        with self.log.open("a") as log:
            options = {"stdin": self.listener or None, "stderr": log, "env": os.environ | variables}
            self.processes.append(subprocess.Popen(command, **options))
        return self.processes[-1]

    def start(self, *arguments, **variables):
        process = self.launch(*arguments, **variables)
        grpc.channel_ready_future(self.connect()).result(60)
        return process

    def page(self, path):
        """Waits for the port."""
        for _ in range(600):
            client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
            with closing(client), suppress(ConnectionRefusedError):
                client.request("GET", path)
                reply = client.getresponse()
                return reply.status, reply.read().decode()
            time.sleep(0.1)
        raise TimeoutError(self.log.read_text())

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.page("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        (value,) = (s.value for s in samples if (s.name, s.labels) == (f"warmpod_{name}", labels))
        return value

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for part in filter(None, (self.channel, self.listener)):
            part.close()
        self.backend.stop(0)


@pytest.fixture(scope="module", params=[False, True], ids=["own-socket", "systemds-socket"])
def proxy(request):
    with tempfile.TemporaryDirectory() as top, closing(Bench(top, request.param)) as bench:
        process = bench.start()
        # It looks for pods that came before it, and no test should take that for its own call.
        assert bench.recorder.calls.get(timeout=60)[0] == f"{RUNTIME}ListPodSandbox"
        yield bench
        bench.channel.close()
        process.terminate()
        assert process.wait(30) == 0


@pytest.fixture
def bench():
    with tempfile.TemporaryDirectory() as top, closing(Bench(top, activated=True)) as bench:
        yield bench


@pytest.fixture
def calls(proxy):
    proxy.recorder.calls = queue.Queue()
    return proxy.recorder.calls


def sandbox(**annotations):
    metadata = cri.PodSandboxMetadata(name="llm", namespace="prod", uid="1")
    own_pids = {"security_context": {"namespace_options": {"pid": 1}}}
    return cri.PodSandboxConfig(metadata=metadata, annotations=annotations, linux=own_pids)


@pytest.mark.parametrize("method", [*sorted(UNARY), f"{RUNTIME}RestorePod", "/other.Service/Call"])
@pytest.mark.parametrize(
    "request_", [UNKNOWN, b"\xff not protobuf, but warmpod.io/"], ids=["new", "broken"]
)
def test_every_call_arrives_and_returns_byte_for_byte(proxy, calls, method, request_):
    assert proxy.channel.unary_unary(method)(request_, timeout=20) == request_
    assert calls.get_nowait()[:2] == (method, request_)
    assert calls.empty()


@pytest.mark.parametrize(
    "annotations",
    [
        {},
        {"note": "warmpod.io/snapshot"},
        {"warmpod.io/snapshot": "off"},
        {"warmpod.io/snapshot": "typo"},
    ],
)
def test_pod_that_warmpod_does_not_take_gets_the_very_bytes(proxy, calls, annotations):
    config = sandbox(**annotations)
    requests = {
        "RunPodSandbox": cri.RunPodSandboxRequest(config=config),
        "CreateContainer": cri.CreateContainerRequest(sandbox_config=config),
    }
    for method, request in requests.items():
        data = UNKNOWN + request.SerializeToString()

        proxy.channel.unary_unary(RUNTIME + method)(data, timeout=20)

        assert calls.get_nowait()[1] == data
    assert calls.empty()


def test_annotated_pod_on_a_node_without_the_handler_is_forwarded_and_explained(proxy, calls):
    request = cri.RunPodSandboxRequest(config=sandbox(**{"warmpod.io/snapshot": "auto"}))

    reply = proxy.channel.unary_unary(f"{RUNTIME}RunPodSandbox")(request.SerializeToString(), 20)

    assert reply == request.SerializeToString()
    explain = warmpod("--config", proxy.config, "explain", "prod/llm", stdout=subprocess.PIPE)
    assert "containerd has no runtime handler 'warmpod'" in explain.communicate()[0]


@pytest.mark.parametrize(
    ("code", "words", "is_forwarded"),
    [
        (grpc.StatusCode.UNAVAILABLE, "connection refused", False),
        (grpc.StatusCode.UNKNOWN, "server is not initialized yet", False),
        (grpc.StatusCode.INTERNAL, "only this call is broken", True),
    ],
)
def test_annotated_pod_does_not_slip_past_while_containerd_starts(
    proxy, calls, code, words, is_forwarded
):
    request = cri.RunPodSandboxRequest(config=sandbox(**{"warmpod.io/snapshot": "auto"}))
    proxy.recorder.refusals[f"{RUNTIME}Status"] = code, words

    run = proxy.channel.unary_unary(f"{RUNTIME}RunPodSandbox")
    call = run.future(request.SerializeToString(), 20)

    assert call.code() is (grpc.StatusCode.OK if is_forwarded else code)
    assert (f"{RUNTIME}RunPodSandbox" in [each[0] for each in calls.queue]) == is_forwarded
    explain = warmpod("--config", proxy.config, "explain", "prod/llm", stdout=subprocess.PIPE)
    assert (words in explain.communicate()[0]) == is_forwarded


@pytest.mark.parametrize("method", [f"{RUNTIME}Status", f"{RUNTIME}Unheard"])
class TestBothPaths:
    def test_metadata_and_deadline_pass(self, proxy, calls, method):
        stub = proxy.channel.unary_unary(method)

        _, call = stub.with_call(b"x", timeout=500, metadata=[("trace", "7")])

        _, _, metadata, seconds_left = calls.get_nowait()
        assert metadata["trace"] == "7"
        assert 400 < seconds_left < 520
        assert (dict(call.initial_metadata()), dict(call.trailing_metadata())) == (
            {"first": "1"},
            {"last-bin": b"\xff"},
        )

    def test_error_keeps_its_code_and_details(self, proxy, method):
        with pytest.raises(grpc.RpcError) as caught:
            proxy.channel.unary_unary(method)(b"fail", timeout=20)

        error = caught.value
        assert (error.code(), error.details()) == (grpc.StatusCode.NOT_FOUND, "no such thing: é")
        assert dict(error.trailing_metadata()) == {"last-bin": b"\xff"}

    def test_cancellation_reaches_the_other_side(self, proxy, calls, method):
        proxy.recorder.cancelled.clear()
        call = proxy.channel.unary_unary(method).future(b"hang")
        calls.get(timeout=20)

        call.cancel()

        assert proxy.recorder.cancelled.wait(15)

    def test_message_of_16_mib_passes(self, proxy, method):
        data = bytes(16 << 20)

        assert proxy.channel.unary_unary(method)(data, timeout=60) == data


def test_stream_passes_each_message_as_it_comes(proxy):
    outgoing = queue.Queue()
    replies = proxy.channel.stream_stream(f"{RUNTIME}StreamSomething")(iter(outgoing.get, None), 20)

    for message in (b"one", b"two"):
        outgoing.put(message)
        assert next(replies) == message
    outgoing.put(None)

    assert list(replies) == []


def test_second_proxy_is_refused_and_the_first_serves_on(proxy):
    second = warmpod("serve", "--config", proxy.config, stderr=subprocess.PIPE)

    assert "Another `warmpod serve`" in second.communicate(timeout=60)[1]
    assert proxy.channel.unary_unary(f"{RUNTIME}Version")(b"x", timeout=20) == b"x"


def version(channel):
    return channel.unary_unary(f"{RUNTIME}Version")(b"x", timeout=60)


def miss(bench):
    request = cri.RunPodSandboxRequest(config=sandbox(**{"warmpod.io/snapshot": "typo\n"}))
    before, deadline = bench.log.read_text().count("Correct the"), time.monotonic() + 20
    bench.channel.unary_unary(f"{RUNTIME}RunPodSandbox")(request.SerializeToString(), 20)
    while bench.log.read_text().count("Correct the") == before:
        assert time.monotonic() < deadline
    # The count is saved in the same turn of the event loop.
    bench.channel.unary_unary(f"{RUNTIME}Version")(b"x", 20)


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_call_made_while_no_proxy_runs_waits_for_the_next(bench, how):
    first = bench.start()
    bench.channel.close()
    getattr(first, how)()
    first.wait(30)

    waiting = bench.connect().unary_unary(f"{RUNTIME}Version").future(b"x", timeout=60)
    bench.launch()

    assert waiting.result() == b"x"


def test_systemd_hears_that_it_is_ready_and_then_alive(bench):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"{bench.top}/notify")
        systemd.settimeout(60)

        bench.start(NOTIFY_SOCKET=f"{bench.top}/notify", WATCHDOG_USEC="60000")

        assert [systemd.recv(100) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]


def test_socket_that_the_network_could_reach_is_refused(bench):
    bench.listener.close()
    bench.listener = socket.create_server(("127.0.0.1", 0))

    assert bench.launch().wait(60) == 1
    assert "not a Unix stream socket" in bench.log.read_text()


def test_wrong_config_gives_way_to_the_fallback_and_says_so(bench):
    good = bench.config.rename(bench.top / "good.toml")
    bench.config.write_text("lisen = 1")

    bench.start("--fallback-config", good)

    assert version(bench.channel) == b"x"
    assert bench.metric("config_ok") == 0
    assert "unknown key 'lisen'" in bench.log.read_text()


def test_mistyped_containerd_socket_gives_way_to_the_fallback(bench):
    good = bench.config.rename(bench.top / "good.toml")
    bench.config.write_text(re.sub(r'(?m)^(containerd = ".*)"', r'\1x"', good.read_text()))

    bench.start("--fallback-config", good)

    assert (version(bench.channel), bench.metric("config_ok")) == (b"x", 0)


def test_outcomes_are_counted_and_logged_as_json_and_outlive_the_proxy(bench):
    first = bench.start()
    miss(bench)
    first.kill()
    first.wait()
    bench.start()
    miss(bench)

    assert bench.metric("outcomes_total", event="SnapshotMiss", reason="BadAnnotation") == 2
    last = [json.loads(line) for line in bench.log.read_text().splitlines()][-1]
    expected = {"level": "WARNING", "namespace": "prod", "pod": "llm", "reason": "BadAnnotation"}
    assert last.items() >= expected.items()
    assert "time" in last


def test_calls_are_counted_under_names_that_no_caller_chooses(bench):
    bench.start()
    with pytest.raises(grpc.RpcError):
        bench.channel.unary_unary(f"{RUNTIME}Status")(b"fail", timeout=20)
    bench.channel.unary_unary(f"{RUNTIME}Status")(b"x", timeout=20)
    bench.channel.unary_unary(f"{RUNTIME}Invented")(b"x", timeout=20)
    miss(bench)

    assert bench.metric("cri_calls_total", method="Status", code="NOT_FOUND") == 1
    assert bench.metric("cri_proxy_seconds_bucket", method="Status", le="+Inf") == 2
    own, whole = (bench.metric(f"cri_{n}_seconds_sum", method="Status") for n in ("proxy", "call"))
    assert 0 < own < whole
    assert [word for word in ("Invented", "llm", "typo") if word in bench.page("/metrics")[1]] == []


def test_callers_that_send_nothing_get_few_threads_and_are_dropped(bench):
    process = bench.start()
    bench.page("/metrics")
    before = len(os.listdir(f"/proc/{process.pid}/task"))

    with ExitStack() as stack:
        address = ("127.0.0.1", bench.port)
        silent = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(13)]
        most, deadline = before, time.monotonic() + 30
        while not select.select(silent, [], [], 0.05)[0] and time.monotonic() < deadline:
            most = max(most, len(os.listdir(f"/proc/{process.pid}/task")))

        assert silent[0].recv(1) == b""
        assert before < most < before + len(silent) - 2
    assert bench.page("/healthz")[0] == 200


def test_health_follows_containerd(bench):
    bench.start()
    assert bench.page("/healthz") == (200, "ok\n")
    assert bench.page("/other")[0] == 404

    bench.backend.stop(0).wait()

    assert bench.page("/healthz") == (503, "containerd does not answer\n")
    assert bench.metric("containerd_up") == 0


@pytest.mark.parametrize("method", [f"{RUNTIME}Version", f"{RUNTIME}Unheard"])
def test_first_call_after_containerd_is_back_reaches_it(bench, method):
    bench.start()
    stub = bench.channel.unary_unary(method)
    bench.backend.stop(0).wait()
    refusals = [stub.future(b"x", 20).code() for _ in range(2)]
    assert refusals == [grpc.StatusCode.UNAVAILABLE] * 2

    bench.start_backend()

    assert stub(b"x", timeout=20) == b"x"


def test_taken_metrics_port_stops_no_call_and_is_used_once_free(bench):
    with socket.create_server(("127.0.0.1", bench.port)):
        bench.start()
        for _ in range(600):
            assert version(bench.channel) == b"x"
            if "no metrics until" in bench.log.read_text():
                break
            time.sleep(0.1)
        assert "no metrics until" in bench.log.read_text()

    assert bench.page("/healthz")[0] == 200
