"""Time the kubelet's most frequent calls, directly and through the proxy. Runs inside the node."""

import json
import time

import grpc

SOCKETS = {"direct": "/run/containerd/containerd.sock", "warmpod": "/run/warmpod/cri.sock"}
METHODS = ["ListPodSandbox", "ListContainers", "Status", "Version"]

channels = {
    name: grpc.insecure_channel(f"unix:{path}", [("grpc.default_authority", "localhost")])
    for name, path in SOCKETS.items()
}
runs = {name: [] for name in SOCKETS}
for _ in range(500):
    for method in METHODS:
        for name, channel in channels.items():
            call = channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")
            started = time.perf_counter()
            call(b"", timeout=10)
            runs[name].append(time.perf_counter() - started)
print(json.dumps(runs))
