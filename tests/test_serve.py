"""`warmpod serve` as a process, in front of a gRPC server that records what reaches it."""

import queue
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from cri_proxy import cri_pb2 as cri
from cri_proxy.forward import LIMITS, RUNTIME, UNARY

# Fields that warmpod does not know, out of order, one of them not UTF-8.
UNKNOWN = b"\xfa\x3f\x02\xff\xfe\x98\x06\x01"


class Recorder(grpc.GenericRpcHandler):
    def __init__(self):
        self.calls, self.cancelled = queue.Queue(), threading.Event()

    def service(self, details):
        def handle(requests, context):
            metadata = dict(context.invocation_metadata())
            context.send_initial_metadata([("first", "1")])
            context.set_trailing_metadata([("last-bin", b"\xff")])
            for request in requests:
                self.calls.put((details.method, request, metadata, context.time_remaining()))
                if request == b"fail":
                    context.abort(grpc.StatusCode.NOT_FOUND, "no such thing: é")
                if request == b"hang":
                    context.add_callback(self.cancelled.set)
                    self.cancelled.wait(20)
                yield request

        return grpc.stream_stream_rpc_method_handler(handle)


def warmpod(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "cli", *arguments], text=True, **options)


@pytest.fixture(scope="module")
def proxy():
    with tempfile.TemporaryDirectory() as top:
        recorder = Recorder()
        backend = grpc.server(ThreadPoolExecutor(4), [recorder], options=LIMITS)
        backend.add_insecure_port(f"unix:{top}/backend.sock")
        backend.start()
        config = Path(top, "config.toml")
        config.write_text(
            f'listen = "{top}/cri.sock"\ncontainerd = "{top}/backend.sock"\n'
            f'state_dir = "{top}/state"\nrun_dir = "{top}/run"\n'
            'kubernetes.kubeconfig = ""\ngpu.resident_helper = false\n'
        )
        process = warmpod("serve", "--config", config)
        with grpc.insecure_channel(f"unix:{top}/cri.sock", LIMITS) as channel:
            try:
                grpc.channel_ready_future(channel).result(60)
                yield SimpleNamespace(channel=channel, recorder=recorder, config=config)
            finally:
                process.terminate()
        assert process.wait(30) == 0
        backend.stop(0)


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
