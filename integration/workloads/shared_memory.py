"""Works with a child through multiprocessing's locks, queues and shared memory, and System V's."""

import ctypes
import multiprocessing
from multiprocessing import shared_memory

from serve import serve

libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
KEY, CREATE = 0x77, 0o1600


def work(name, lock, asked, answered):
    block = shared_memory.SharedMemory(name)
    segment = ctypes.c_int.from_address(libc.shmat(libc.shmget(KEY, 4, 0), None, 0))
    while amount := asked.get():
        with lock:
            block.buf[0] += amount
            segment.value += amount
        answered.put(amount)


def add(amount):
    asked.put(int(amount))
    answered.get(timeout=5)
    by_name = shared_memory.SharedMemory(block.name)
    with lock:
        return [block.buf[0], by_name.buf[0], segment.value]


if __name__ == "__main__":
    # A spawned child opens the semaphores by name, so those names stay in /dev/shm.
    context = multiprocessing.get_context("spawn")
    lock, asked, answered = context.Lock(), context.Queue(), context.Queue()
    nameless = multiprocessing.get_context("fork").Lock()
    block = shared_memory.SharedMemory(create=True, size=1 << 20)
    segment = ctypes.c_int.from_address(libc.shmat(libc.shmget(KEY, 4, CREATE), None, 0))
    context.Process(target=work, args=(block.name, lock, asked, answered), daemon=True).start()
    add(5)
    serve(add)
