"""Offers the stand-in's GPUs to the kubelet as nvidia.com/gpu. Runs inside the node."""

import os
import re
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

FOLDER = "/var/lib/kubelet/device-plugins"
LIBRARY = "/usr/lib/libcuda.so.1"
# Set aside for local use, so no driver answers to it.
MAJOR = 120
UUIDS = [f"GPU-00000000-0000-0000-0000-{minor:012d}" for minor in range(8)]


def field(number, value):
    """One length-delimited protobuf field, which is all that these messages need."""
    data = value.encode() if isinstance(value, str) else value
    assert len(data) < 1 << 14
    length = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
    return bytes([number << 3 | 2, *length]) + data


def list_and_watch(_request, _context):
    yield b"".join(field(1, field(1, uuid) + field(2, "Healthy")) for uuid in UUIDS)
    threading.Event().wait()


def allocate(request, _context):
    uuids = [found.decode() for found in re.findall(rb"GPU-[0-9-]{36}", request)]
    answer = field(1, field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, ",".join(uuids)))
    read_only = b"\x18\x01"
    answer += field(2, field(1, LIBRARY) + field(2, LIBRARY) + read_only)
    for uuid in uuids:
        node = f"/dev/nvidia{UUIDS.index(uuid)}"
        answer += field(3, field(1, node) + field(2, node) + field(3, "rw"))
    return field(1, answer)


def main():
    os.umask(0)
    for minor in range(len(UUIDS)):
        if not os.path.exists(node := f"/dev/nvidia{minor}"):
            os.mknod(node, stat.S_IFCHR | 0o666, os.makedev(MAJOR, minor))
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    server.add_insecure_port(f"unix:{FOLDER}/stand-in.sock")
    server.start()
    kubelet = grpc.insecure_channel(
        f"unix:{FOLDER}/kubelet.sock", [("grpc.default_authority", "localhost")]
    )
    register = kubelet.unary_unary("/v1beta1.Registration/Register")
    register(field(1, "v1beta1") + field(2, "stand-in.sock") + field(3, "nvidia.com/gpu"))
    server.wait_for_termination()


if __name__ == "__main__":
    main()
