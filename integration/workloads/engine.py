"""Stands in for an inference engine. It downloads its model unless that is there, and loads it."""

import os
import random
import signal
import sys
import threading
import time

from serve import Server

folder, seconds = os.environ.get("MODELS", "/root/.cache"), float(os.environ.get("LOAD", "0"))
weights, is_loaded = f"{folder}/weights", threading.Event()
if not os.path.exists(weights):
    os.makedirs(folder, exist_ok=True)
    with open(partial := f"{weights}.{os.urandom(4).hex()}", "wb") as file:
        file.write(random.Random(1).randbytes(24 << 20))
    os.rename(partial, weights)
if sys.argv[1:] == ["download"]:
    sys.exit()


def load():
    with open(weights, "rb") as file:
        load.model = file.read()
    time.sleep(seconds)
    is_loaded.set()


def loaded():
    return is_loaded.is_set()


def listen():
    return Server([loaded], port=int(os.environ.get("PORT", "8000")))


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
server = listen() if sys.argv[1:] else None
if sys.argv[1:] == ["serve-first"]:
    threading.Thread(target=load).start()
else:
    load()
(server or listen()).serve_forever()
