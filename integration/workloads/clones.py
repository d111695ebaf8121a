"""Start-ups that a careless restore would get wrong. Each returns the function that answers."""

import ctypes
import json
import multiprocessing
import os
import socket
import socketserver
import sqlite3
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PEER = os.environ.get("PEER", "127.0.0.1")
ROWS, FILES = 9000, 9001
libc = ctypes.CDLL(None, use_errno=True)
kept = []


def in_background(function):
    threading.Thread(target=function, daemon=True).start()


def fetch(path, data=None):
    with urllib.request.urlopen(f"http://{PEER}:{FILES}{path}", data) as reply:
        return reply.read()


def peer():
    """A database, and a web server with a model, an API and a collector of traces."""
    state = {"model": b"v1", "posted": []}

    class Rows(socketserver.StreamRequestHandler):
        def handle(self):
            for _ in self.rfile:
                self.wfile.write(b"row\n")

    class Files(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.reply(state["model"].ljust(1 << 20 if self.path == "/weights" else 0))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            state["posted"].append([self.client_address[0], self.path, body.decode("latin-1")])
            self.reply(b"")

        def reply(self, body):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def answer(model=""):
        state["model"] = model.encode() or state["model"]
        return state["posted"]

    in_background(socketserver.ThreadingTCPServer(("", ROWS), Rows).serve_forever)
    in_background(ThreadingHTTPServer(("", FILES), Files).serve_forever)
    return answer


def download():
    model = fetch("/weights").strip().decode()
    return lambda: model


def login():
    kept.append(fetch("/login"))


def download_and_register():
    kept.extend((fetch("/weights"), fetch("/members", b"me")))


def datagram():
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"join", (PEER, 7946))


def database():
    kept.append(socket.create_connection((PEER, ROWS)))


def harmless_calls():
    fetch("/v1/traces", b"span")
    socket.create_connection((PEER, ROWS)).close()
    socket.socket().connect_ex((PEER, 1))
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"starts:1|c", (PEER, 8125))
    with (
        socket.create_server(("", 9100)) as own,
        socket.create_connection(("127.0.0.1", 9100)) as c,
    ):
        c.sendall(b"to itself")
        with own.accept()[0] as accepted:
            accepted.sendall(accepted.recv(9))


def chatter():
    """For a sidecar."""
    peer()
    while True:
        fetch("/login")
        time.sleep(0.05)


def sidecar_login():
    while socket.socket().connect_ex(("127.0.0.1", FILES)):
        time.sleep(0.05)
    urllib.request.urlopen(f"http://127.0.0.1:{FILES}/login").read()


def slow_harmless_calls():
    harmless_calls()
    time.sleep(2)


def own_address():
    line = socket.socket(type=socket.SOCK_DGRAM)
    line.connect((PEER, 9))
    kept.append(line.getsockname()[0])
    line.close()


def own_file():
    kept.append(open(f"/data/{os.urandom(8).hex()}.jsonl", "x"))  # noqa: SIM115


def own_directory():
    kept.append(tempfile.mkdtemp(dir="/data"))


def weights():
    model = Path("/model/weights").read_text()[:2]
    return lambda: model


def slow_reader():
    """It is still loading when someone else changes the row."""
    began = time.time()
    rows = sqlite3.connect("/data/rows.db")
    kept.append(rows.execute("select * from rows").fetchall())
    rows.close()
    print("read", flush=True)
    while not os.stat("/data/rows.db").st_mtime > began:
        time.sleep(0.05)


def model_size():
    return len(kept[0])


def pool(keeps=False):
    kept.append(os.urandom(40 << 20))
    workers = ProcessPoolExecutor(3, multiprocessing.get_context("fork"))
    workers.submit(model_size).result()
    if not keeps:
        kept.clear()
    return lambda: workers.submit(model_size).result(3)


def pool_with_model():
    return pool(keeps=True)


def threads():
    for _ in range(400):
        in_background(threading.Event().wait)


def half_closed():
    listener, pairs = socket.create_server(("127.0.0.1", ROWS)), []
    for _ in range(20):
        client = socket.create_connection(listener.getsockname(), timeout=2)
        pairs.append((client, listener.accept()[0]))
        client.sendall(b"question")
        client.shutdown(socket.SHUT_WR)

    def answer():
        for _, server in pairs:
            server.sendall(server.recv(99) + server.recv(99) + b"?")
        return [client.recv(99).decode() for client, _ in pairs]

    kept.append(listener)
    return answer


def landlock():
    writing = struct.pack("Q", 1 << 1)
    rules = libc.syscall(444, writing, len(writing), 0)
    assert rules >= 0 and libc.prctl(38, 1, 0, 0, 0) == 0 and libc.syscall(446, rules, 0) == 0
    os.close(rules)


def landlock_in_a_helper():
    subprocess.run(
        [sys.executable, "-Bc", "import clones; clones.landlock()"], cwd="/app", check=True
    )


def peer_identity():
    listener, first = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    listener.bind("\0api")
    listener.listen()
    first.connect("\0api")
    kept.append(listener)
    lines = [first, listener.accept()[0], *socket.socketpair()]

    def answer():
        with socket.socket(socket.AF_UNIX) as later:
            later.connect("\0api")
            asked = (
                s.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12) for s in (*lines, later)
            )
            return [struct.unpack("iii", value)[1:] for value in asked]

    return answer


def killed_child():
    kept.append(child := subprocess.Popen(["sleep", "99"]))
    child.kill()
    return child.wait


def cpu_clock():
    while time.process_time() < 0.5:
        pass
    before = time.process_time(), sum(os.times()[:2])
    return lambda: [time.process_time() - before[0], sum(os.times()[:2]) - before[1]]


def random_numbers():
    import random

    return lambda: [random.random(), os.environ["HOSTNAME"]]


def token():
    kept.append(Path("/var/run/secrets/kubernetes.io/serviceaccount/token").read_text())


def name_file():
    kept.append(Path("/about/name").read_text())


def later_child():
    """Its children get the variables that it started with, as those of a C program do."""
    first = Path("/proc/self/environ").read_text().split("\0")[:-1]
    code = "import json, os; print(json.dumps(os.environ['HOSTNAME']))"
    variables = dict(entry.split("=", 1) for entry in first)
    return lambda: json.loads(subprocess.check_output([sys.executable, "-c", code], env=variables))


if __name__ == "__main__":
    from serve import serve

    respond = globals()[sys.argv[1]]() or (lambda: None)

    def answer(**query):
        return respond(**query)

    serve(answer)
