"""The workload's front process. As in vLLM, it serves HTTP, and a spawned engine has the model.

server.py MODEL DEVICE PARTS make NAME BYTES
server.py MODEL DEVICE PARTS serve NAME PORT

PARTS lists the optional parts, with commas between them. It imports nothing of warmpod.
"""

import ctypes
import http.server
import json
import os
import socketserver
import sys
import time

import engine

_FIRST_PROMPT = 0


class Front:
    """vLLM's front process has no CUDA context, but it uses NVML and may call cuInit."""

    def __init__(self, folder, device, parts, name):
        moments = {"launch": time.monotonic()}
        self._uses_driver = "front-driver" in parts
        self._call("libnvidia-ml.so.1", "nvmlInit_v2")
        self._call("libcuda.so.1", "cuInit", 0)
        self._engine = engine.Engine(folder, device, name, parts)
        self._known = {
            "token": os.urandom(8).hex(),
            "first_prompt_at_start": self._engine.call("logits", _FIRST_PROMPT),
            "cuda_pids": [os.getpid()] * self._uses_driver + [self._engine.pid],
            "moments": moments | self._engine.moments | {"warm-up": time.monotonic()},
        }

    def _call(self, library, name, *arguments):
        if self._uses_driver and (code := getattr(ctypes.CDLL(library), name)(*arguments)):
            raise RuntimeError(f"{name} gave error {code}")

    def health(self):
        return {}

    def logits(self, prompt):
        now = self._engine.call("logits", _FIRST_PROMPT)
        logits = self._engine.call("logits", int(prompt))
        return {**self._known, "logits": logits, "first_prompt_now": now}

    def check(self):
        return {"logits": self._engine.call("logits", _FIRST_PROMPT)}

    # These two do what warmpod's adapter does for vLLM.

    def release(self):
        self._call("libnvidia-ml.so.1", "nvmlShutdown")
        self._engine.call("release")

    def allocate(self):
        self._call("libnvidia-ml.so.1", "nvmlInit_v2")
        self._engine.call("allocate")


def make(folder, device, parts, name, size):
    engine.make(folder, device, name, int(size))
    # A fault in the model shows now, while a simpler one can still take its place.
    front = Front(folder, device, parts, name)
    before = front.logits(1)
    front.release()
    front.allocate()
    if not before["logits"] == front.logits(1)["logits"] != front.logits(2)["logits"]:
        raise RuntimeError("the logits are not a function of the prompt")


def serve(folder, device, parts, name, port):
    front = Front(folder, device, parts, name)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name, *arguments = self.path.strip("/").split("/")
            answer = getattr(front, name)(*arguments)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    # Not HTTPServer, which asks a name server for the machine's name.
    socketserver.TCPServer.allow_reuse_address = True
    socketserver.TCPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    folder, device, parts, verb, *arguments = sys.argv[1:]
    {"make": make, "serve": serve}[verb](folder, device, parts.split(","), *arguments)
