"""Holds every kind of socket: on its own addresses, between its processes, and to another host."""

import os
import socket
import threading

from serve import Server, serve

V4, V6 = os.environ["POD_IPS"].split(",")
OUTSIDE = (os.environ["OUTSIDE_HOST"], int(os.environ["OUTSIDE_PORT"]))
ABSTRACT = "\0sockets"


def echo(connection):
    while data := connection.recv(100):
        connection.sendall(data)


def tcp_pair(host, listen_on=None):
    family = socket.AF_INET6 if ":" in (listen_on or host) else socket.AF_INET
    listener = socket.create_server(
        (listen_on or host, 0), family=family, dualstack_ipv6=listen_on == "::"
    )
    ours = socket.create_connection((host, listener.getsockname()[1]))
    return forked(ours, listener)


def unix_pair(name):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(name)
    listener.listen()
    listeners[name] = listener
    ours = socket.socket(socket.AF_UNIX)
    ours.connect(name)
    return forked(ours, listener)


def forked(ours, listener):
    """The other end goes to another process."""
    theirs, _ = listener.accept()
    if os.fork() == 0:
        echo(theirs)
        os._exit(0)
    theirs.close()
    ours.settimeout(5)
    return ours


listeners = {}
pairs = {
    "pod-v4": tcp_pair(V4),
    "pod-v6": tcp_pair(V6),
    "mapped": tcp_pair(V4, listen_on="::"),
    "loopback": tcp_pair("127.0.0.1"),
    "abstract": unix_pair(ABSTRACT),
    "path": unix_pair("/tmp/sockets.sock"),
}
outside = socket.create_connection(OUTSIDE, timeout=2)
datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
datagrams.bind((V4, 9001))


def answer_datagrams():
    while True:
        datagrams.sendto(*datagrams.recvfrom(100))


def between(name):
    pairs[name].sendall(b"ping")
    return [pairs[name].recv(100).decode(), pairs[name].getsockname()[:1]]


def new_unix_connections():
    for name, listener in listeners.items():
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(name)
            listener.accept()[0].close()
    return len(listeners)


def outside_reads():
    return outside.recv(100).decode()


def reconnect():
    with socket.create_connection(OUTSIDE, timeout=2) as again:
        return again.getsockname()[0]


for work in (
    answer_datagrams,
    Server((), V6, 8006).serve_forever,
    Server((), "::", 9090).serve_forever,
):
    threading.Thread(target=work, daemon=True).start()
serve(between, new_unix_connections, outside_reads, reconnect, host=V4)
