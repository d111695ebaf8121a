"""The proxy against the real containerd, and our .proto against the real one."""

import stat
import subprocess
import sys

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from cri_proxy import cri_pb2, forward
from integration import cluster, expect
from integration.cluster import template
from integration.node import paths, software

SOCKETS = {"direct": "/run/containerd/containerd.sock", "proxy": "/run/warmpod/cri.sock"}
# These would change something, or their answers move from one moment to the next.
NOT_COMPARED = {"UpdateRuntimeConfig", "ImageFsInfo", "ListContainerStats", "ListPodSandboxStats"}
WIRE_TYPES = {
    descriptor_pb2.FieldDescriptorProto.TYPE_ENUM: descriptor_pb2.FieldDescriptorProto.TYPE_INT32
}


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    source, out = paths.SOFTWARE / "forky" / software.UPSTREAM_PROTO, tmp_path_factory.mktemp("cri")
    compiler = [sys.executable, "-m", "grpc_tools.protoc", f"-I{source.parent}"]
    subprocess.run([*compiler, f"--descriptor_set_out={out}/set", source.name], check=True)
    (file,) = descriptor_pb2.FileDescriptorSet.FromString((out / "set").read_bytes()).file
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool.FindFileByName(file.name)


@pytest.fixture
def call(upstream):
    """Returns the status, the details and the replies of a call, on either socket."""
    options = [("grpc.default_authority", "localhost")]
    channels = {
        way: grpc.insecure_channel(f"unix:{cluster.path(p)}", options) for way, p in SOCKETS.items()
    }

    def send(way, path, request=b"", timeout=20):
        try:
            return grpc.StatusCode.OK, "", list(channels[way].unary_stream(path)(request, timeout))
        except grpc.RpcError as error:
            return error.code(), error.details(), []

    yield send
    for channel in channels.values():
        channel.close()


def methods(upstream):
    for service in upstream.services_by_name.values():
        for method in service.methods:
            yield f"/{service.full_name}/{method.name}", method


def decoded(method, data):
    """containerd lists things in no fixed order."""
    reply = message_factory.GetMessageClass(method.output_type).FromString(data)
    return sorted(str(reply).splitlines())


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


def test_calls_taken_to_be_unary_are(upstream):
    streams = {path: m.client_streaming or m.server_streaming for path, m in methods(upstream)}

    assert not any(streams[path] for path in forward.UNARY)


def test_every_method_answers_as_containerd_does(upstream, call):
    cluster.wait_for(
        lambda: not cluster.api("pods")["items"],
        "earlier pods to go",
    )
    unknown_field = b"\xfa\x3f\x03new"
    for path, method in methods(upstream):
        # An empty id would be the start of every id.
        first = method.input_type.fields[0] if method.input_type.fields else None
        names_one = first and first.name.endswith("_id")
        if method.name in NOT_COMPARED or method.name in ("RunPodSandbox", "GetContainerEvents"):
            continue
        request = (b"\x0a\x07unknown" if names_one else b"") + unknown_field

        def agree(path=path, method=method, request=request):
            answers = [call(way, path, request) for way in SOCKETS]
            direct, proxied = ((c, d, [decoded(method, r) for r in rs]) for c, d, rs in answers)
            return direct == proxied

        cluster.wait_for(agree, f"equal answers to {path}", timeout=90)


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
