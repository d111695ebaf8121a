"""One small program for each kind of kernel state.

Each function sets its state up, and returns a check that it still works. `RESTORES` must come back.
`COLD` must be refused before the pause, with a finding of the given kind that has the given words.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import select
import signal
import socket
import sqlite3
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
IS_X86 = os.uname().machine == "x86_64"
PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
RESTORES, COLD = {}, {}
kept = []
# Addresses whose mappings the observer reports.
watched = []


def restores(function):
    RESTORES[function.__name__] = function
    return function


def cold(kind, words):
    def register(function):
        COLD[function.__name__] = (function, kind, words)
        return function

    return register


def keep(thing):
    kept.append(thing)
    return thing


def in_thread(prepare=lambda: None, then=None):
    prepared = threading.Event()

    def run():
        prepare()
        prepared.set()
        (then or threading.Event().wait)()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    assert prepared.wait(5)
    return thread


def in_child(work):
    """Returns a function that runs `work` in a forked child, and gives its verdict."""
    here, there = socket.socketpair()
    if not os.fork():
        while there.recv(1):
            there.send(b"%d" % work())
        os._exit(0)
    there.close()
    here.settimeout(10)
    return lambda: here.send(b"?") and here.recv(1) == b"1"


def until(condition):
    while not condition():
        time.sleep(0.005)


def state(pid):
    with open(f"/proc/{pid}/status") as file:
        return next(line.split()[1] for line in file if line.startswith("State"))


def new_path(name="file"):
    return os.path.join(tempfile.mkdtemp(), name)


def region(size, rights=3):
    address = libc.mmap(None, size, rights, PRIVATE, -1, 0)
    watched.append(address)
    return address


def listener(host="127.0.0.1", protocol=0):
    line = keep(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, 1, protocol))
    line.bind((host, 0))
    line.listen()
    line.settimeout(5)
    return line


def call(door):
    return socket.create_connection(door.getsockname()[:2], 5)


def answers(door):
    with call(door) as caller:
        caller.send(b"hi")
        with door.accept()[0] as peer:
            return peer.recv(2) == b"hi"


def datagrams(family=socket.AF_INET, address=("127.0.0.1", 0)):
    line = keep(socket.socket(family, socket.SOCK_DGRAM))
    line.bind(address)
    line.settimeout(5)
    return line


def exists():
    return True


@restores
def pinned_thread():
    cpu = {max(os.sched_getaffinity(0))}
    thread = in_thread(lambda: os.sched_setaffinity(0, cpu))
    return lambda: os.sched_getaffinity(thread.native_id) == cpu


@restores
def pinned_child():
    cpu = {min(os.sched_getaffinity(0))}
    child = keep(subprocess.Popen(["sleep", "infinity"]))
    os.sched_setaffinity(child.pid, cpu)
    return lambda: os.sched_getaffinity(child.pid) == cpu and child.poll() is None


@restores
def scheduling():
    def prepare():
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(3)
        assert libc.syscall(251 if IS_X86 else 30, 1, 0, 3 << 13) == 0
        assert libc.prctl(29, 777_000, 0, 0, 0) == 0
        libc.prctl(15, b"tuned")

    in_thread(prepare)
    return exists


@restores
def process_settings():
    resource.setrlimit(resource.RLIMIT_MSGQUEUE, (4096, 8192))
    os.umask(0o027)
    libc.prctl(36, 1, 0, 0, 0)
    with open("/proc/self/coredump_filter", "w") as file:
        file.write("0x17")
    return exists


@restores
def pending_signal():
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
        signal.raise_signal(signal.SIGUSR2)

    in_thread(prepare)
    return exists


@restores
def long_sleeps():
    woke = []
    for nap in (lambda: libc.sleep(7200), lambda: libc.poll(None, 0, 7_200_000)):
        thread = in_thread(then=lambda nap=nap: woke.append(nap()))
        until(lambda thread=thread: state(thread.native_id) == "S")
    time.sleep(0.05)
    return lambda: not woke


@restores
def long_sleep_that_was_stopped():
    """It goes on as restart_syscall. syscall() takes the number from a register, as musl does."""
    hours = (ctypes.c_long * 2)(7200, 0)
    if not (child := os.fork()):
        # In the main thread, the agent's signal would end it.
        in_thread(then=lambda: libc.syscall(35 if IS_X86 else 101, hours, None)).join()
        os._exit(0)
    threads = Path(f"/proc/{child}/task")
    until(lambda: any("nanosleep" in place.read_text() for place in threads.glob("*/wchan")))
    os.kill(child, signal.SIGSTOP)
    until(lambda: {state(thread.name) for thread in threads.iterdir()} == {"T"})
    os.kill(child, signal.SIGCONT)
    until(lambda: {state(thread.name) for thread in threads.iterdir()} == {"S"})
    return lambda: state(child) != "Z"


@restores
def zombie():
    child = keep(subprocess.Popen(["sh", "-c", "exit 7"]))
    until(lambda: state(child.pid) == "Z")
    return lambda: os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT).si_status == 7


@restores
def tuned_listener():
    door = listener("::1")
    for option in (
        (socket.SOL_TCP, socket.TCP_USER_TIMEOUT, 9000),
        (socket.SOL_TCP, socket.TCP_DEFER_ACCEPT, 7),
        (socket.SOL_TCP, socket.TCP_MAXSEG, 1200),
        (socket.SOL_TCP, socket.TCP_CONGESTION, b"reno"),
        (socket.SOL_TCP, socket.TCP_NODELAY, 1),
        (socket.IPPROTO_IPV6, socket.IPV6_TCLASS, 0x28),
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    ):
        door.setsockopt(*option)
    # SO_ZEROCOPY. As gRPC does, it carries on if that is refused.
    libc.setsockopt(door.fileno(), socket.SOL_SOCKET, 60, struct.pack("i", 1), 4)
    return lambda: answers(door)


@restores
def multipath_listener():
    try:
        door = listener(protocol=262)
    except OSError:
        door = listener()
    return lambda: answers(door)


@restores
def connection_with_unread_bytes():
    door = listener()
    caller = keep(call(door))
    caller.setsockopt(socket.SOL_TCP, socket.TCP_NOTSENT_LOWAT, 4096)
    peer = keep(door.accept()[0])
    caller.send(b"queued")
    return lambda: peer.recv(9, socket.MSG_PEEK) == b"queued"


@restores
def tuned_datagrams():
    line = datagrams()
    for option in ((0, 10, 2), (0, 11, 1), (0, 13, 1), (1, 35, 1), (17, 104, 1), (0, 33, 4)):
        line.setsockopt(*option)
    return lambda: line.sendto(b"x", line.getsockname()) and len(line.recvmsg(1, 99)[1]) == 2


@restores
def unix_queues():
    pairs = [keep(socket.socketpair(type=kind)) for kind in (1, 2, 5)]
    for sender, _ in pairs:
        sender.send(b"queued")
    return lambda: all(peer.recv(9, socket.MSG_PEEK) == b"queued" for _, peer in pairs)


@restores
def pipes():
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 17)
    os.write(into, b"x")
    os.mkfifo(path := new_path())
    os.open(path, os.O_RDWR | os.O_NONBLOCK)
    return lambda: os.write(into, os.read(out, 9)) == 1


@restores
def event_descriptors():
    counter, poller = os.eventfd(5), keep(select.epoll())
    poller.register(counter, select.EPOLLIN)
    assert libc.signalfd(-1, struct.pack("Q", 1 << signal.SIGUSR1 - 1), 0) > 0
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
    libc.timerfd_settime(timer, 0, struct.pack("4q", 9000, 0, 9000, 0), None)
    os.pidfd_open(os.getpid())
    return lambda: poller.poll(0) == [(counter, select.EPOLLIN)]


@restores
def files():
    named = os.open(new_path(), os.O_RDWR | os.O_CREAT)
    gone = os.open(path := new_path(), os.O_RDWR | os.O_CREAT | os.O_APPEND)
    os.unlink(path)
    sealed = os.memfd_create("sealed", os.MFD_ALLOW_SEALING)
    for fd in (named, gone, sealed):
        os.write(fd, b"content")
    fcntl.fcntl(sealed, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    fcntl.lockf(named, fcntl.LOCK_EX, 3, 2)
    os.open("/usr", os.O_PATH)
    return lambda: {os.pread(fd, 9, 0) for fd in (named, gone, sealed)} == {b"content"}


@restores
def terminal():
    master, other = os.openpty()
    return lambda: os.write(master, b"x\n") and os.read(other, 9) == b"x\n"


@restores
def read_only_database():
    with sqlite3.connect(path := new_path("model.db")) as store:
        store.execute("create table weights as select 7")
    store.close()
    store = sqlite3.connect(f"file:{path}?mode=ro", uri=True)
    return lambda: store.execute("select * from weights").fetchall() == [(7,)]


@restores
def advised_memory():
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP, mmap.MADV_NOHUGEPAGE, 18):
        address = region(1 << 20)
        ctypes.memset(address, 1, 1 << 20)
        assert libc.madvise(ctypes.c_void_p(address), 1 << 20, advice) == 0
    return lambda: ctypes.string_at(address + 999, 1) == b"\1"


@restores
def reservation_beyond_ram():
    island = libc.mmap(None, 1 << 40, 0, PRIVATE, -1, 0) + (400 << 30)
    assert libc.mprotect(ctypes.c_void_p(island), 1 << 20, 3) == 0
    ctypes.memset(island, 9, 1 << 20)
    return in_child(lambda: ctypes.string_at(island, 1 << 20) == b"\t" * (1 << 20))


@restores
def pages_shared_by_fork():
    size = 24 << 20
    address = libc.mmap(None, size + (2 << 20), 0, PRIVATE, -1, 0)
    assert libc.mprotect(ctypes.c_void_p(address), size, 3) == 0
    ctypes.memmove(address, os.urandom(size), size)

    def is_shared():
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            file.seek(address // mmap.PAGESIZE * 8)
            entries = memoryview(file.read(size // mmap.PAGESIZE * 8)).cast("Q")
        # Present, and not mapped exclusively.
        return all(entry >> 63 and not entry >> 56 & 1 for entry in entries)

    # A page is absent for a moment while the kernel moves it. A copy would stay a copy.
    check = in_child(lambda: is_shared() or time.sleep(0.2) or is_shared())
    # The parent's mapping grows, so that its bounds are no longer the child's.
    assert libc.mprotect(ctypes.c_void_p(address + size), 1 << 20, 3) == 0
    return check


@restores
def system_v_objects():
    queue, message = libc.msgget(0, 0o600), struct.pack("l3s", 1, b"job")
    libc.msgsnd(queue, message, 3, 0)
    room = ctypes.create_string_buffer(len(message))
    return lambda: (
        libc.msgrcv(queue, room, 3, 0, 0o4000) == 3 and not libc.msgsnd(queue, room, 3, 0)
    )


@cold("file-identity", "SQLite")
def database():
    keep(sqlite3.connect(new_path("rows"), isolation_level=None)).execute("create table t (n)")


@cold("file-identity", "cache.db")
def empty_database():
    keep(sqlite3.connect(new_path("cache.db"))).execute("select 1")


@cold("lost-data", "has not accepted a connection")
def unaccepted_connection():
    keep(call(listener("::1")))


@cold("lost-data", "has not accepted a message")
def unaccepted_message():
    with call(listener()) as caller:
        caller.send(b"rank 1")


@cold("lost-data", "the last 3 bytes")
def last_bytes_of_a_connection():
    keep(call(door := listener()))
    with door.accept()[0] as peer:
        peer.send(b"bye")


@cold("lost-data", "datagram")
def unread_datagram():
    line = datagrams()
    line.sendto(b"x", line.getsockname())


@cold("lost-data", "datagram")
def unix_datagram_with_a_sender():
    ear, mouth = (datagrams(socket.AF_UNIX, new_path()) for _ in range(2))
    mouth.sendto(b"x", ear.getsockname())


@cold("lost-data", "inotify")
def unread_file_event():
    libc.inotify_add_watch(libc.inotify_init1(0), os.fsencode(folder := tempfile.mkdtemp()), 0x100)
    os.mkdir(f"{folder}/new")


@cold("multicast", "239.7.7.7")
def multicast_member():
    request = socket.inet_aton("239.7.7.7") + socket.inet_aton("127.0.0.1")
    datagrams(address=("", 0)).setsockopt(socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, request)


@cold("multicast", "ff02::77")
def multicast_member_v6():
    request = socket.inet_pton(socket.AF_INET6, "ff02::77") + struct.pack("I", 1)
    line = datagrams(socket.AF_INET6, ("::", 0))
    line.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)


@cold("unknown-state", "SO_ZEROCOPY")
def zero_copy():
    keep(call(door := listener())).setsockopt(socket.SOL_SOCKET, 60, 1)
    keep(door.accept())


@cold("unknown-state", "SEM_UNDO")
def taken_semaphore():
    assert libc.semop(libc.semget(0, 1, 0o600), struct.pack("Hhh", 0, 1, 0x1000), 1) == 0


@cold("unknown-state", "TCP MD5")
def signed_segments():
    peer = struct.pack("H2x4s120x", socket.AF_INET, socket.inet_aton("127.0.0.1"))
    # The attempt counts, also on a kernel that is built without them.
    libc.setsockopt(keep(socket.socket()).fileno(), 6, 14, peer + struct.pack("2xH84x", 1), 216)


@cold("pod-state", "keyring")
def kernel_key():
    libc.syscall(248 if IS_X86 else 217, b"user", b"name", b"secret", 6, -2)


@cold("pod-state", "firewall")
def firewall_rules():
    socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12).close()


@cold("pod-state", "somaxconn")
def own_sysctl():
    with open("/proc/sys/net/core/somaxconn", "w") as setting:
        setting.write("99")


@cold("unknown-state", "32 bits")
def large_event_count():
    os.eventfd_write(os.eventfd(0), 1 << 40)


@cold("pod-state", "'jobs'")
def closed_message_queue():
    os.close(libc.mq_open(b"/jobs", os.O_CREAT | os.O_RDWR, 0o600, None))


@cold("descriptor", "message queue")
def open_message_queue():
    assert libc.mq_open(b"/open", os.O_CREAT | os.O_RDWR, 0o600, None) > 0
    libc.mq_unlink(b"/open")


@cold("descriptor", "before it has restored that thread")
def thread_proc_file():
    os.open(f"/proc/self/task/{in_thread().native_id}/stat", os.O_RDONLY)


@cold("descriptor", "userfaultfd")
def userfaultfd():
    assert libc.syscall(323 if IS_X86 else 282, 1) > 0


@cold("descriptor", "packet mode")
def packet_pipe():
    os.pipe2(os.O_DIRECT)


@cold("descriptor", "before it was accepted")
def used_unix_connection():
    door, caller = (keep(socket.socket(socket.AF_UNIX)) for _ in range(2))
    door.bind(new_path())
    door.listen()
    caller.connect(door.getsockname())
    caller.send(b"early")


@cold("descriptor", "UDP_CORK")
def corked_datagrams():
    datagrams().setsockopt(socket.IPPROTO_UDP, 1, 1)


@cold("task", "'cat' (pid")
def stopped_child():
    child = keep(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    child.send_signal(signal.SIGSTOP)
    until(lambda: state(child.pid) == "T")


@cold("task", "own working directory")
def thread_with_its_own_directory():
    in_thread(lambda: libc.unshare(0x200))
