"""The HTTP server that the test workloads share. Each function given to it is a JSON route."""

import json
import os
import signal
import socket
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

# Two pods that report the same one share one start-up.
BIRTH = os.urandom(8).hex()


def health():
    return True


def birth():
    return BIRTH


def hostname():
    return socket.gethostname()


def read(path):
    with open(path) as file:
        return file.read()


def write(path, text):
    with open(path, "w") as file:
        return file.write(text)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        try:
            status, body = 200, self.server.routes[url.path[1:]](**dict(parse_qsl(url.query)))
        except Exception:  # noqa: BLE001 - the test gets the traceback
            status, body = 500, traceback.format_exc()
        data = json.dumps(body).encode()
        self.send_response(307 if url.path == "/redirect" else status)
        if url.path == "/redirect":
            self.send_header("Location", url.query.removeprefix("to="))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, routes, host="0.0.0.0", port=8000):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), Handler, bind_and_activate=False)
        # The usual way also looks up a name, and the node has no name server.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind((host, port))
        self.server_activate()
        self.routes = {f.__name__: f for f in (health, birth, hostname, read, write, *routes)}


def serve(*routes, host="0.0.0.0", on_sigterm=lambda *_: os._exit(0)):
    signal.signal(signal.SIGTERM, on_sigterm)
    Server(routes, host).serve_forever()
