"""The workload: one CUDA process that answers with digests of its logits. It imports no warmpod.

server.py MODEL DEVICE make ENGINE BYTES
server.py MODEL DEVICE serve PORT ENGINE...
"""

import http.server
import importlib
import json
import os
import socketserver
import sys
import time

_FIRST_PROMPT = 0


def make(folder, device, name, size):
    engine = importlib.import_module(name)
    engine.make(folder, device, int(size))


def serve(folder, device, port, *names):
    moments = {"launch": time.monotonic()}
    modules = [importlib.import_module(name) for name in names]
    moments["import"] = time.monotonic()
    models = [module.Model(folder, device) for module in modules]
    moments["load"] = time.monotonic()

    def logits(prompt):
        return [model.logits(prompt) for model in models]

    for model in models:
        model.warm_up()
    known = {"token": os.urandom(8).hex(), "first_prompt_at_start": logits(_FIRST_PROMPT)}
    moments["warm-up"] = time.monotonic()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = {}
            if (prompt := self.path.removeprefix("/logits/")).isdigit():
                answer = {**known, "moments": moments, "logits": logits(int(prompt))}
                answer["first_prompt_now"] = logits(_FIRST_PROMPT)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    # Not HTTPServer, which asks a name server for the machine's name.
    socketserver.TCPServer.allow_reuse_address = True
    socketserver.TCPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    folder, device, verb, *arguments = sys.argv[1:]
    {"make": make, "serve": serve}[verb](folder, device, *arguments)
