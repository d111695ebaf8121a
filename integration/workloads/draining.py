"""Notes its preStop hook and its SIGTERM in /out, and then each moment until it is killed."""

import os
import signal
import ssl
import threading
import time

from serve import Server


def note(word):
    with open(f"/out/{os.uname().nodename}", "a") as out:
        print(word, time.monotonic(), file=out)


def health():
    assert os.path.exists("/tmp/go")


def drain():
    note("hook")


def terminate(*_):
    note("signal")
    while True:
        time.sleep(0.1)
        note("alive")


signal.signal(signal.SIGTERM, terminate)
if os.path.isdir("/tls"):
    secure, context = Server([drain], port=8443), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/tls/tls.crt", "/tls/tls.key")
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    threading.Thread(target=secure.serve_forever, daemon=True).start()
Server([health, drain]).serve_forever()
