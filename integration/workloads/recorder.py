"""Listens long before it is ready, and keeps every byte that it is sent, on TCP and UDP."""

import socket
import sys
import threading
import time

from serve import Server, serve

heard = []
is_ready = False


def keep(listener):
    while True:
        heard.append(listener.accept()[0].recv(1000))


def keep_datagrams(line):
    while True:
        heard.append(line.recv(1000))


def note(text):
    heard.append(text.encode())


def health():
    assert is_ready


def alive():
    return True


def has_heard(text):
    return sum(text.encode() in item for item in heard)


def get_ready():
    global is_ready
    time.sleep(float(sys.argv[1]))
    is_ready = True


datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
datagrams.bind(("", 9001))
threading.Thread(target=keep, args=(socket.create_server(("", 9000)),), daemon=True).start()
threading.Thread(target=keep_datagrams, args=(datagrams,), daemon=True).start()
threading.Thread(target=get_ready, daemon=True).start()
if sys.argv[2:]:
    import ssl

    secure, context = Server([alive], port=8443), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{sys.argv[2]}/tls.crt", f"{sys.argv[2]}/tls.key")
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    threading.Thread(target=secure.serve_forever, daemon=True).start()
serve(note, health, alive, has_heard)
