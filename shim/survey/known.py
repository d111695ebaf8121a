"""What is known to survive, from the source of CRIU 4.2. The survey reports anything else.

The findings page of the manual lists these tables.
"""

import socket

# Tests show that these run without the agent as they do after a cold start.
PROGRAMS = ("nginx", "llama-server", "ollama", "raylet", "gcs_server")

# criu/files.c, dump_one_file. These are the names after "anon_inode:".
ANONYMOUS_FILES = ("[eventfd]", "[eventpoll]", "[pidfd]", "[signalfd]", "[timerfd]", "inotify")
# criu/files.c, dump_chrdev, by major number.
DEVICES = {
    1: "/dev/null and its like",
    5: "/dev/ptmx",
    **dict.fromkeys(range(136, 144), "/dev/pts"),
}
# The dump is told not to copy a larger file that has been deleted.
LARGEST_DELETED_FILE = 512 << 20

# criu/sk-inet.c, can_dump_ipproto. Unix, netlink and raw sockets are saved with any protocol.
IP_PROTOCOLS = {1: "ICMP", 6: "TCP", 17: "UDP", 58: "ICMPv6", 136: "UDP-Lite"}

# criu/proc_parse.c, handle_vma. Anonymous memory and regular files are saved too.
SPECIAL_MAPPINGS = ("[anon", "[heap]", "[stack]", "[vdso]", "[vsyscall]", "[vvar")
# The VmFlags of /proc/PID/smaps that CRIU saves, or that the kernel derives from the rest.
MAPPING_FLAGS = frozenset(
    "ac bt dc dd de dp dw ex gd gu hg ht lo me mg mr ms mw nh nr rd rr sd sh sr ss wf wr".split()  # noqa: SIM905
)
# Those that it drops.
LOST_MAPPING_FLAGS = {"lf": "lock-on-fault", "sl": "a seal"}

# The socket options that a program can set and read back, other than those that CRIU saves in
# criu/sockets.c, sk-inet.c and sk-tcp.c. A restore sets them again.
REPAIRED_OPTIONS = {
    socket.SOL_SOCKET: {
        29: "SO_TIMESTAMP",
        35: "SO_TIMESTAMPNS",
        40: "SO_RXQ_OVFL",
        42: "SO_PEEK_OFF",
        45: "SO_SELECT_ERR_QUEUE",
        46: "SO_BUSY_POLL",
        47: "SO_MAX_PACING_RATE",
        # Only a container that started cold can set it. sockets.py refuses it where it is in use.
        60: "SO_ZEROCOPY",
        69: "SO_PREFER_BUSY_POLL",
        74: "SO_TXREHASH",
        75: "SO_RCVMARK",
        76: "SO_PASSPIDFD",
        82: "SO_RCVPRIORITY",
        83: "SO_PASSRIGHTS",
    },
    socket.IPPROTO_IP: {
        1: "IP_TOS",
        2: "IP_TTL",
        6: "IP_RECVOPTS",
        7: "IP_RETOPTS",
        8: "IP_PKTINFO",
        10: "IP_MTU_DISCOVER",
        11: "IP_RECVERR",
        12: "IP_RECVTTL",
        13: "IP_RECVTOS",
        19: "IP_TRANSPARENT",
        20: "IP_RECVORIGDSTADDR",
        21: "IP_MINTTL",
        23: "IP_CHECKSUM",
        24: "IP_BIND_ADDRESS_NO_PORT",
        25: "IP_RECVFRAGSIZE",
        26: "IP_RECVERR_RFC4884",
        33: "IP_MULTICAST_TTL",
        34: "IP_MULTICAST_LOOP",
        49: "IP_MULTICAST_ALL",
        51: "IP_LOCAL_PORT_RANGE",
    },
    socket.IPPROTO_IPV6: {
        11: "IPV6_FLOWINFO",
        16: "IPV6_UNICAST_HOPS",
        18: "IPV6_MULTICAST_HOPS",
        19: "IPV6_MULTICAST_LOOP",
        23: "IPV6_MTU_DISCOVER",
        25: "IPV6_RECVERR",
        29: "IPV6_MULTICAST_ALL",
        31: "IPV6_RECVERR_RFC4884",
        33: "IPV6_FLOWINFO_SEND",
        51: "IPV6_RECVHOPLIMIT",
        53: "IPV6_RECVHOPOPTS",
        56: "IPV6_RECVRTHDR",
        58: "IPV6_RECVDSTOPTS",
        60: "IPV6_RECVPATHMTU",
        62: "IPV6_DONTFRAG",
        66: "IPV6_RECVTCLASS",
        67: "IPV6_TCLASS",
        70: "IPV6_AUTOFLOWLABEL",
        72: "IPV6_ADDR_PREFERENCES",
        73: "IPV6_MINHOPCOUNT",
        74: "IPV6_RECVORIGDSTADDR",
        75: "IPV6_TRANSPARENT",
        77: "IPV6_RECVFRAGSIZE",
    },
    socket.IPPROTO_TCP: {
        7: "TCP_SYNCNT",
        8: "TCP_LINGER2",
        9: "TCP_DEFER_ACCEPT",
        13: "TCP_CONGESTION",
        16: "TCP_THIN_LINEAR_TIMEOUTS",
        18: "TCP_USER_TIMEOUT",
        23: "TCP_FASTOPEN",
        25: "TCP_NOTSENT_LOWAT",
        27: "TCP_SAVE_SYN",
        36: "TCP_INQ",
        37: "TCP_TX_DELAY",
        44: "TCP_RTO_MAX_MS",
        45: "TCP_RTO_MIN_US",
        46: "TCP_DELACK_MAX_US",
    },
    socket.IPPROTO_UDP: {
        101: "UDP_NO_CHECK6_TX",
        102: "UDP_NO_CHECK6_RX",
        103: "UDP_SEGMENT",
        104: "UDP_GRO",
    },
}
# A connection negotiates these, or has no use for them. They are read from other sockets alone.
UNCONNECTED_OPTIONS = {socket.IPPROTO_TCP: {2: "TCP_MAXSEG", 10: "TCP_WINDOW_CLAMP"}}
# These name an interface of the source pod, or come with state that cannot be set again.
LOST_OPTIONS = {
    socket.SOL_SOCKET: {37: "SO_TIMESTAMPING", 44: "SO_LOCK_FILTER"},
    socket.IPPROTO_IP: {4: "IP_OPTIONS", 32: "IP_MULTICAST_IF", 50: "IP_UNICAST_IF"},
    socket.IPPROTO_IPV6: {54: "IPV6_HOPOPTS", 57: "IPV6_RTHDR", 59: "IPV6_DSTOPTS"},
    socket.IPPROTO_TCP: {30: "TCP_FASTOPEN_CONNECT", 31: "TCP_ULP"},
    socket.IPPROTO_UDP: {100: "UDP_ENCAP"},
}
# Settings in /proc/TID that CRIU drops. A restore writes them again.
THREAD_FILES = ("coredump_filter", "timerslack_ns")
