"""Offers the stand-in's GPUs to the kubelet, as a device plugin and as a DRA driver.

Runs inside the node. The file /run/stand-in/next can name a strategy and the minor numbers to give.
"""

import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

FOLDER = "/var/lib/kubelet/device-plugins"
DRA_DRIVER = "gpu.stand-in.test"
DRA_SOCKET = "/var/lib/kubelet/plugins_registry/stand-in.sock"
DRIVER_ROOT = "/run/nvidia/driver"
LIBRARY_FOLDER = f"/usr/lib/{os.uname().machine}-linux-gnu"
LIBRARIES = [f"{LIBRARY_FOLDER}/{name}.so.1" for name in ("libcuda", "libnvidia-ml")]
CDI_SPEC = "/etc/cdi/stand-in.json"
UUIDS = [f"GPU-00000000-0000-0000-0000-{minor:012x}" for minor in range(16)]
_READ_ONLY = b"\x18\x01"


def field(number, value):
    """One length-delimited protobuf field, which is all that these messages need."""
    data = value.encode() if isinstance(value, str) else value
    assert len(data) < 1 << 14
    length = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
    return bytes([number << 3 | 2, *length]) + data


def pair(number, first, second, more=b""):
    return field(number, field(1, first) + field(2, second) + more)


def list_and_watch(_request, _context):
    yield b"".join(pair(1, uuid, "Healthy") for uuid in UUIDS)
    threading.Event().wait()


def _next(usual):
    file = Path("/run/stand-in/next")
    strategy, minors = json.loads(file.read_text()) if file.exists() else ("nodes", None)
    return strategy, [UUIDS[minor] for minor in minors] if minors else usual


def allocate(request, _context):
    strategy, uuids = _next([found.decode() for found in re.findall(rb"GPU-[\w-]{36}", request)])
    names = [f"nvidia.com/gpu={uuid}" for uuid in uuids]
    variable = pair(1, "NVIDIA_VISIBLE_DEVICES", ",".join(uuids))
    nodes = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/gdrdrv"]
    nodes += [f"/dev/nvidia{UUIDS.index(uuid)}" for uuid in uuids]
    requests = "/var/run/nvidia-container-devices"
    answers = {
        "nodes": [
            variable,
            *(pair(2, file, DRIVER_ROOT + file, _READ_ONLY) for file in LIBRARIES),
            *(pair(3, node, node, field(3, "rw")) for node in nodes),
        ],
        "envvar": [variable],
        "volume-mounts": [
            pair(1, "NVIDIA_VISIBLE_DEVICES", requests),
            *(pair(2, f"{requests}/{uuid}", "/dev/null") for uuid in uuids),
        ],
        "cdi-annotations": [pair(4, f"cdi.k8s.io/plugin_{os.urandom(8).hex()}", ",".join(names))],
        "cdi-cri": [field(5, field(1, name)) for name in names],
    }
    return field(1, b"".join(answers[strategy]))


def get_info(_request, _context):
    return b"".join(map(field, range(1, 5), ("DRAPlugin", DRA_DRIVER, DRA_SOCKET, "v1.DRAPlugin")))


def _claims(request):
    return [uid.decode() for uid in re.findall(rb"\x12\x24([\w-]{36})", request)]


def prepare(request, _context):
    names = b"".join(field(4, f"nvidia.com/gpu={uuid}") for uuid in _next([])[1])
    device = field(1, field(2, "node") + field(3, "gpu") + names)
    return b"".join(pair(1, uid, device) for uid in _claims(request))


def unprepare(request, _context):
    return b"".join(pair(1, uid, "") for uid in _claims(request))


def main():
    unary = grpc.unary_unary_rpc_method_handler
    services = {
        "v1beta1.DevicePlugin": {
            "GetDevicePluginOptions": unary(lambda *_: b""),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
            "Allocate": unary(allocate),
        },
        "pluginregistration.Registration": {
            "GetInfo": unary(get_info),
            "NotifyRegistrationStatus": unary(lambda *_: b""),
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": unary(prepare),
            "NodeUnprepareResources": unary(unprepare),
        },
    }
    handlers = [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    server = grpc.server(ThreadPoolExecutor(4), handlers)
    server.add_insecure_port(f"unix:{FOLDER}/stand-in.sock")
    server.add_insecure_port(f"unix:{DRA_SOCKET}")
    server.start()
    kubelet = grpc.insecure_channel(
        f"unix:{FOLDER}/kubelet.sock", [("grpc.default_authority", "localhost")]
    )
    register = kubelet.unary_unary("/v1beta1.Registration/Register")
    register(field(1, "v1beta1") + field(2, "stand-in.sock") + field(3, "nvidia.com/gpu"))
    server.wait_for_termination()


if __name__ == "__main__":
    main()
