"""The proxy against the real containerd, and our .proto against the real one."""

import re
import stat

import grpc
import pytest
from google.protobuf import descriptor_pb2

from integration import cluster, cri, expect
from integration.cluster import template
from integration.cri import SOCKETS
from warmpod.cri_proxy import cri_pb2, forward

UNKNOWN_FIELD = b"\xfa\x3f\x03new"
LIFE = ["RunPodSandbox", "CreateContainer", "StartContainer"]
END = ["StopContainer", "RemoveContainer", "StopPodSandbox", "RemovePodSandbox"]
# Their numbers and tokens move from one moment to the next.
MOVING = re.compile(r"Stats|Metrics|ImageFsInfo|Exec$|Attach|PortForward")
WIRE_TYPES = {
    descriptor_pb2.FieldDescriptorProto.TYPE_ENUM: descriptor_pb2.FieldDescriptorProto.TYPE_INT32
}


@pytest.fixture
def upstream():
    return cri.upstream()


@pytest.fixture
def channels():
    with cri.channel("direct") as direct, cri.channel("proxy") as proxy:
        yield {"direct": direct, "proxy": proxy}


@pytest.fixture
def call(channels):
    """Returns the status, the details and the replies of a call, on either socket."""

    def send(way, path, request=b"", timeout=60):
        try:
            return grpc.StatusCode.OK, "", list(channels[way].unary_stream(path)(request, timeout))
        except grpc.RpcError as error:
            return error.code(), error.details(), []

    return send


@pytest.fixture
def idle_node(channels):
    cluster.wait_for(lambda: not cluster.api("pods")["items"], "earlier pods to go", 90)
    with cluster.stopped("kubelet"):
        # The kubelet would remove them within a minute. The proxy renames their handlers.
        for sandbox in cri.call(channels["proxy"], "ListPodSandbox").items:
            cri.call(channels["proxy"], "RemovePodSandbox", pod_sandbox_id=sandbox.id)
        yield


def readable(name, data):
    """containerd lists things in no fixed order."""
    text = str(cri.reply(name, data))
    if MOVING.search(name):
        # A counter that is still at zero is left out.
        return sorted(
            set(re.findall(r"^ *(\w+) \{", text, re.MULTILINE))
            | set(re.findall(r"http://.*/", text))
        )
    return sorted(text.splitlines())


def agree(call, name, **fields):
    request = cri.request(name, **fields) + UNKNOWN_FIELD
    answers = [call(way, cri.path_of(name), request) for way in SOCKETS]
    direct, proxied = ((c, d, [readable(name, r) for r in rs]) for c, d, rs in answers)
    assert direct == proxied, name
    return direct[0]


def test_every_field_of_ours_is_upstreams(upstream):
    def shape(field):
        kind = WIRE_TYPES.get(field.type, field.type)
        return field.number, kind, field.is_repeated, field.message_type and field.message_type.name

    for name, ours in cri_pb2.DESCRIPTOR.message_types_by_name.items():
        theirs = upstream.message_types_by_name[name].fields_by_name
        assert {f.name: shape(f) for f in ours.fields} == {
            f.name: shape(theirs[f.name]) for f in ours.fields
        }
    for name in ("StopContainer", "RemoveContainer", "CheckpointContainer"):
        assert (
            upstream.message_types_by_name[f"{name}Request"].fields_by_number[1].name
            == "container_id"
        )


def test_calls_taken_to_be_unary_are():
    methods = cri.methods().values()
    streams = {cri.path_of(m.name): m.client_streaming or m.server_streaming for m in methods}

    assert not any(streams[path] for path in forward.UNARY)


def test_every_method_refuses_what_does_not_exist_as_containerd_does(call, idle_node):
    for name in cri.methods().keys() - {"GetContainerEvents"}:
        agree(call, name, container_id="unknown", pod_sandbox_id="unknown")


def test_every_method_treats_a_live_pod_as_containerd_does(call, channels, idle_node):
    watch = cri.path_of("GetContainerEvents")
    streams = [channels[way].unary_stream(watch)(b"", 120) for way in SOCKETS]
    others = sorted(cri.methods().keys() - {*LIFE, *END, "GetContainerEvents"})
    stories, codes, ids = [], {}, set()
    for way in SOCKETS:
        sandbox, container = cri.configs("both-ways", ["sleep", "600"])
        fields, story = {"config": sandbox, "sandbox_config": sandbox}, []
        for name in (*LIFE, *END):
            if name == END[0]:
                asked = {"cmd": ["echo", "é"], "stdout": True, "verbose": True, "linux": {}}
                asked |= {"location": "/run/both-ways.tar", "image": {"image": "127.0.0.1:1/none"}}
                codes = {other: agree(call, other, **fields, **asked) for other in others}
            code, _, (data,) = call(
                way, cri.path_of(name), cri.request(name, **fields) + UNKNOWN_FIELD
            )
            made = {field.name: value for field, value in cri.reply(name, data).ListFields()}
            fields |= {"config": container, **made}
            ids |= set(made.values())
            story.append((code, list(made)))
        stories.append(story)

    assert stories[0] == stories[1]
    assert {codes[name] for name in ("ExecSync", "Exec", "ContainerStats")} == {grpc.StatusCode.OK}

    def ours(stream):
        """containerd gives its first listener the events of earlier pods too."""
        name = "GetContainerEvents"
        own = (event for event in stream if cri.reply(name, event).container_id in ids)
        return sorted(readable(name, next(own)) for _ in range(4 * len(ids)))

    direct, proxied = map(ours, streams)
    assert direct == proxied


def test_unknown_method_is_answered_by_containerd(call):
    path = f"{forward.RUNTIME}RestorePodSomeDay"

    assert call("proxy", path) == call("direct", path)
    assert "RestorePodSomeDay" in call("proxy", path)[1]


def test_kubelet_sees_the_handler_that_it_asked_for(namespace, call):
    plain = namespace.start(template("plain", annotations={})).ready()
    expect.captured(namespace.start(template("plain")))

    def handlers(way):
        (reply,) = call(way, f"{forward.RUNTIME}ListPodSandbox")[2]
        return {
            item.runtime_handler for item in cri_pb2.ListPodSandboxResponse.FromString(reply).items
        }

    assert handlers("direct") == {"", "warmpod"}
    assert handlers("proxy") == {""}
    assert plain.events() == []
    assert not cluster.path(f"/run/warmpod/containers/{plain.container_id}").exists()
    assert ".warmpod" not in plain.get("/read?path=/proc/mounts")


def test_socket_and_state_are_roots_alone():
    for name in (
        SOCKETS["proxy"],
        "/run/warmpod",
        "/var/lib/warmpod/bin",
        "/var/lib/warmpod/secret",
    ):
        found = cluster.path(name).stat()
        assert (found.st_uid, stat.S_IMODE(found.st_mode) & 0o077) == (0, 0), name
