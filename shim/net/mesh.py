"""Istio's ambient mode. Its proxy runs on the node, and has sockets in each pod's network."""

import socket

# The node's rules give the kubelet's probes these source addresses.
PROBE_SOURCES = {
    socket.AF_INET: "169.254.7.127",
    socket.AF_INET6: "fd16:9254:7127:1337:ffff:ffff:ffff:ffff",
}
# Other pods' connections arrive encrypted on this port, whichever port they are meant for. The
# proxy passes them on over loopback.
TUNNEL = 15008
# The low 12 bits of the mark on the proxy's own sockets. They repeat a container's calls.
MARK = 0x539
PORTS = {15001, 15006, TUNNEL, 15053}
