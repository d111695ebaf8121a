"""stepper.py [MEBIBYTES]: takes steps, each with a random number, and writes each to two files.

One is in an emptyDir, and is overwritten. The other is a log, which a test may put on the node.
"""

import mmap
import os
import random
import socket
import sys
import threading
import time

from serve import serve

BLOCK = 1 << 20
LIFE = os.urandom(4).hex()
scratch = os.open("/work/steps", os.O_RDWR | os.O_CREAT | os.O_TRUNC)
log = os.open(os.environ.get("LOG", "/work/steps.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
memory = mmap.mmap(-1, int(sys.argv[1] if sys.argv[1:] else 1) * BLOCK, mmap.MAP_PRIVATE)
first_state, drawn, lock = random.getstate(), [], threading.Lock()


def change(share="1"):
    noise, mixer = os.urandom(BLOCK), random.SystemRandom()
    memory.seek(0)
    for _ in range(int(len(memory) // BLOCK * float(share))):
        memory.write(noise.translate(bytes(mixer.sample(range(256), 256))))


def step():
    while True:
        with lock:
            drawn.append(random.random())
            os.write(scratch, b"%d\n" % len(drawn))
            os.write(log, f"{LIFE} {len(drawn)}\n".encode())
        time.sleep(0.02)


def state():
    """With whether its numbers and its file are those of a program that was never disturbed."""
    with lock:
        replay = random.Random()
        replay.setstate(first_state)
        with open("/work/steps") as file:
            is_whole = file.read().split() == [str(n + 1) for n in range(len(drawn))]
        is_whole &= drawn == [replay.random() for _ in drawn]
        names = socket.gethostname(), os.environ["HOSTNAME"]
        return {"life": LIFE, "steps": len(drawn), "is_whole": is_whole, "names": names}


def leave(status):
    os._exit(int(status))


def terminated(*_):
    lock.acquire(timeout=1)
    os.write(log, f"{LIFE} SIGTERM\n".encode())
    os._exit(0)


change()
threading.Thread(target=step, daemon=True).start()
serve(state, change, leave, on_sigterm=terminated)
