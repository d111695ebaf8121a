"""workers.py NAME: servers whose work goes on while nobody asks for anything."""

import ctypes
import mmap
import os
import random
import socket
import sys
import threading
import time

from serve import serve

MIB = 1 << 20
done = []


def in_background(work):
    threading.Thread(target=work, daemon=True).start()


def job():
    """Computes after its reply."""

    def work():
        end = time.thread_time() + 3
        while time.thread_time() < end:
            pass
        print("job finished", flush=True)

    in_background(work)


def speak(listener):
    """Streams words for four seconds, in a protocol of its own."""
    while True:
        with listener.accept()[0] as line:
            line.recv(100)
            for _ in range(10):
                line.sendall(b"word\n")
                time.sleep(0.4)


def beat():
    """Notes the longest time between two of its beats."""
    done.append(0)
    while True:
        before = time.monotonic()
        time.sleep(0.1)
        done[0] = max(done[0], time.monotonic() - before)


def churn():
    """Reads, moves, frees and forks its memory, too slowly to count as computing."""
    seeded = random.Random(1)
    for number, area in enumerate(areas):
        while not os.path.exists("/signals/go"):
            time.sleep(0.05)
        wanted = bytearray(pattern(number))
        start = seeded.randrange(200) * mmap.PAGESIZE
        action = "fork" if area is areas[-1] else ACTIONS[number % len(ACTIONS)]
        if action == "discard":
            area.madvise(mmap.MADV_DONTNEED, start, 8 * mmap.PAGESIZE)
            wanted[start : start + 8 * mmap.PAGESIZE] = bytes(8 * mmap.PAGESIZE)
        elif action == "grow":
            area.resize(64 * MIB)
        elif action == "shrink and grow":
            area.resize(MIB // 2)
            area.resize(MIB)
            wanted[MIB // 2 :] = bytes(MIB // 2)
        elif action == "protect":
            address = ctypes.addressof(ctypes.c_char.from_buffer(area)) + start
            assert libc.mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, mmap.PROT_READ) == 0
        elif action == "system call":
            with open("/dev/zero", "rb", 0) as zeros:
                zeros.readinto(memoryview(area)[start : start + 10])
            wanted[start : start + 10] = bytes(10)
        elif action == "fork":
            if not (child := os.fork()):
                os._exit(area[:MIB] != wanted)
            assert os.waitpid(child, 0)[1] == 0
        done.append(hash(bytes(wanted)))
        print(action, flush=True)
        time.sleep(0.2)


def pattern(number):
    return (random.Random(number).randbytes(4099) * 256)[:MIB]


def wrong_areas():
    return [n for n, area in enumerate(areas) if hash(area[:MIB]) != done[n]]


def results():
    return done


ACTIONS = ["discard", "grow", "shrink and grow", "protect", "system call", "nothing"]
libc, areas = ctypes.CDLL(None), []
if sys.argv[1] == "churn":
    for number in range(2 * len(ACTIONS) + 1):
        areas.append(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE))
        areas[-1].write(pattern(number))
    in_background(churn)
else:
    ballast = os.urandom(MIB) * 300
    in_background(beat)
    in_background(lambda: speak(socket.create_server(("", 9000))))
serve(job, results, wrong_areas)
