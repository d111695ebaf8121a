"""What real processes keep of their pod's name and of their random numbers.

A restore is played by giving the running agent another pod's orders.
"""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.cluster_of_two import HOST
from warmpod.lifecycle.plan import (
    CaptureOptions,
    CapturePlan,
    Container,
    Fingerprint,
    Pod,
    RestorePlan,
)
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import oom_score, processes
from warmpod.shim.capturing import identity, randomness
from warmpod.shim.workload import agents
from warmpod.snapshot import guest_files

FIRST = {"HOSTNAME": "web-5d8-first", "POD_IP": "127.0.0.7", "NODE": "node-1"}
SECOND = {"HOSTNAME": "web-5d8-second", "POD_IP": "127.0.0.8", "NODE": "node-2"}
THIRD = {"HOSTNAME": "web-5d8-third", "POD_IP": "127.0.0.9", "NODE": "node-3"}
HEAD = "import http.server, json, logging, os, platform, socket, subprocess, sys\n"
# Under the agent's observer. The machine's own name may be part of any other word.
NAMED = "socket.gethostname._real = lambda: b'web-5d8-first'.decode()\n"
TAIL = """
print("ready", flush=True)
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


@pytest.fixture
def start(node, tmp_path, monkeypatch):
    folder, children = StateDir(str(tmp_path)), []
    monkeypatch.setattr(guest_files, "MOUNT", folder.guest)
    known = Fingerprint(key={}, workload="", portable_key={}, host=HOST)

    def fields(values):
        container = Container(id="", name="", pod=Pod("", "", ""), identity=values)
        return {"settings": node, "container": container, "fingerprint": known}

    options = CaptureOptions(image="", downward_env=("HOSTNAME", "POD_IP"), recurring_env=("NODE",))
    plan = CapturePlan(**fields(FIRST), capture=options)
    agents.prepare(folder, plan)
    site = tmp_path / "site-packages"

    def start(code, shell="", flags="-B", **libraries):
        for name, text in libraries.items():
            (site / name).mkdir(parents=True)
            (site / name / "__init__.py").write_text(HEAD + NAMED + text)
            (site / name / "version.py").write_text("__version__ = '0.32.0'")
        (tmp_path / "app.py").write_text(HEAD + code + TAIL)
        command = [sys.executable, flags, str(tmp_path / "app.py")]
        child = subprocess.Popen(
            ["sh", "-c", shell, "sh", *command] if shell else command,
            env={**FIRST, "PATH": os.defpath, "PYTHONPATH": f"{folder.guest}/python:{site}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        children.append(child)
        assert "ready\n" in iter(child.stdout.readline, "")

        def capture(plan):
            container = agents.Agents(folder, plan, child.pid)
            reached = container.rehearse()
            found = identity.findings(plan, child.pid, reached, container.spent)
            return reached, {finding.kind: finding for finding in found}

        reached, found = capture(plan)

        def ask(expression, meanwhile=lambda: None):
            print(expression, file=child.stdin, flush=True)
            meanwhile()
            return json.loads(child.stdout.readline())

        def restore(values=SECOND):
            restored = RestorePlan(**fields(values), snapshot="")
            # CRIU maps the new pod's mark. Here the process keeps the one that it has.
            with mock.patch.object(agents, "MARK", "unused.mark"):
                agents.prepare(folder, restored)
            with agents.Agents(folder, restored, child.pid).told(list(reached)):
                child.send_signal(signal.SIGCONT)
            folder.set(restored_at=1.0)

        def capture_again():
            return capture(CapturePlan(**fields(SECOND), capture=options, on_demand=""))

        return SimpleNamespace(
            pid=child.pid,
            found=found,
            kept=identity.kept_env(plan, reached),
            ask=ask,
            restore=restore,
            capture_again=capture_again,
            agents=agents.Agents(folder, plan, child.pid),
        )

    yield start
    for child in children:
        child.communicate()


def probed(handler):
    """A server that has answered one request with that statement."""
    return f"""
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        {handler}
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
with socket.create_connection(server.server_address) as probe:
    probe.sendall(b"GET /\\r\\n\\r\\n")
    server.handle_request()
"""


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("me = os.environ['POD_IP'].encode()", "POD_IP"),
        ("shard = hash(os.getenv('HOSTNAME')) % 4", "HOSTNAME"),
        ("me = socket.gethostname().upper()", "HOSTNAME"),
        ("me = platform.node()", "HOSTNAME"),
        ("me = os.uname()[1]", "HOSTNAME"),
        ("url = os.path.expandvars('http://$POD_IP')", "POD_IP"),
        ("url = 'http://{POD_IP}'.format(**os.environ)", "POD_IP"),
        ("own = {k: v for k, v in os.environ.items() if k.startswith('POD')}", "POD_IP"),
        ("print(me := os.environ['POD_IP'])", "POD_IP"),
        (probed("Handler.me = socket.gethostname()"), "HOSTNAME"),
    ],
)
def test_program_that_took_its_name_or_address_is_wrong(start, code, name):
    (found,) = start(code).found.values()

    assert (found.kind, found.is_wrong) == ("own-name", True)
    assert f"read {name} at app.py:" in found.what


@pytest.mark.parametrize(
    "code",
    [
        "env = os.environ.copy(); subprocess.run(['true'], env={**env, 'A': 'b'})",
        "from wsgiref.simple_server import make_server; server = make_server('127.0.0.1', 0, None)",
        "system = platform.platform(), os.uname().machine",
        "print(f'on {socket.gethostname()}'); logging.info('at %s', os.environ['POD_IP'])",
        "server = socket.create_server((os.environ['POD_IP'], 0))",
        probed("self.wfile.write((socket.gethostname() + os.environ['POD_IP']).encode())"),
    ],
)
def test_read_that_keeps_nothing_raises_nothing(start, code):
    assert start(code).found == {}


@pytest.mark.parametrize(
    ("library", "code", "is_wrong"),
    [
        ("client", "is_local = socket.gethostname() == 'localhost'", False),
        ("client", "saved = dict(os.environ)", False),
        ("client", "name = socket.gethostname(); me = f'worker@{name}'", True),
        ("client", "name = socket.gethostname(); seen = {name + ':1': 1}", True),
        ("client", "name = socket.gethostname(); sent = name.encode()", True),
        ("client", "names = (socket.gethostname(), 80)", True),
        ("client", "class Client: name = socket.gethostname()", True),
        ("client", "url = 'http://' + os.environ['POD_IP']", True),
        ("vllm", "url = 'tcp://' + os.environ['POD_IP']", False),
    ],
)
def test_library_counts_if_it_keeps_the_value_and_no_adapter_vouches(
    start, library, code, is_wrong
):
    assert bool(start(f"import {library}", **{library: code}).found) is is_wrong


LOGGER = """
class Logger:
    def __init__(self):
        self.host = socket.gethostname()
        self.fields = {"host": self.host, "tags": [self.host]}
logger = Logger()
"""


def test_librarys_plain_copies_of_the_hostname_are_replaced(start):
    program = start("from logs import logger", logs=LOGGER)
    assert program.found == {}

    program.restore()

    new = SECOND["HOSTNAME"]
    assert program.ask("vars(logger)") == {"host": new, "fields": {"host": new, "tags": [new]}}


def test_adapter_does_not_vouch_for_the_program_around_its_engine(start):
    assert "own-name" in start("import vllm; me = os.environ['POD_IP']", vllm="").found


def test_nodes_name_binds_the_snapshot_to_the_node(start):
    program = start("node = os.environ['NODE']")

    assert (program.found, program.kept) == ({}, {"NODE": "node-1"})


def test_copies_of_the_environment_and_variables_that_a_script_made_get_the_new_values(start):
    program = start("config = dict(os.environ)", shell='URL=http://$POD_IP:80 exec "$@"')

    program.restore()

    assert program.ask("config['HOSTNAME'], os.environ['URL']") == [
        SECOND["HOSTNAME"],
        "http://127.0.0.8:80",
    ]


def test_snapshot_of_a_restored_process_gives_the_next_pod_its_own_values(start):
    program = start("config = dict(os.environ)", shell='URL=http://$POD_IP:80 exec "$@"')
    program.restore()

    assert program.capture_again() == ({program.pid: {}}, {})
    program.restore(THIRD)

    assert program.ask("config['HOSTNAME'], os.environ['URL']") == [
        THIRD["HOSTNAME"],
        "http://127.0.0.9:80",
    ]


STOPS_IN_THE_HANDLER = f"""
import marshal, signal
def stop_at_the_orders(frame, event, function):
    if event == "c_return" and function is marshal.load:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGSTOP)
def take_a_repeated_signal():
    sys.setprofile(stop_at_the_orders)
    signal.raise_signal({agents.SIGNAL})
"""


def test_process_that_was_dumped_in_the_agents_handler_has_its_name_at_its_next_step(start):
    program = start(STOPS_IN_THE_HANDLER)

    def restore_once_stopped():
        os.waitpid(program.pid, os.WUNTRACED)
        program.restore()

    name = program.ask("take_a_repeated_signal() or os.environ['HOSTNAME']", restore_once_stopped)

    assert name == SECOND["HOSTNAME"]


def test_late_answer_to_a_restore_does_not_count_for_the_next_capture(start, monkeypatch):
    program, send = start(STOPS_IN_THE_HANDLER), agents._signal_main_threads
    program.restore()
    captures = []

    def send_and_continue(pids):
        send(pids)
        os.kill(program.pid, signal.SIGCONT)

    def capture_once_stopped():
        os.waitpid(program.pid, os.WUNTRACED)
        monkeypatch.setattr(agents, "_signal_main_threads", send_and_continue)
        captures.append(program.capture_again())

    program.ask("take_a_repeated_signal()", capture_once_stopped)
    program.restore(THIRD)

    assert captures == [({program.pid: {}}, {})]
    assert program.ask("os.environ['HOSTNAME']") == THIRD["HOSTNAME"]


SLOW_HOOK = """
import _thread, threading, time
may_end = threading.Event()
hook = may_end.wait
def end_the_hook():
    may_end.set()
    while _thread._count():
        time.sleep(0.01)
"""


def test_late_answer_of_a_hook_that_timed_out_does_not_count_for_the_next_capture(
    start, monkeypatch
):
    program, send = start(SLOW_HOOK), agents._signal_main_threads
    with pytest.raises(agents.TaskTimeout):
        program.agents.ask("call", "__main__", "hook", timeout=0.3, only=[program.pid])

    def end_the_hook_and_send(pids):
        program.ask("end_the_hook()")
        send(pids)

    monkeypatch.setattr(agents, "_signal_main_threads", end_the_hook_and_send)

    assert program.capture_again() == ({program.pid: {}}, {})


# It answers every signal alike, and takes a new identity only once in its life.
EARLIER_AGENT = f"""
import signal
def answer(*_):
    folder = os.path.dirname(os.path.dirname(sys.modules["warmpod_agent"].__file__))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
        line.setblocking(False)
        try:
            line.sendto(b"ok", os.path.join(folder, {agents.ANSWERS!r}))
        except OSError:
            pass
# The real handler keeps the mark mapped.
real = signal.signal({agents.SIGNAL}, answer)
"""


def test_earlier_releases_agent_counts_as_none_once_it_has_been_restored(start):
    program = start(EARLIER_AGENT)
    assert program.found == {}

    program.restore()

    reached, found = program.capture_again()
    assert (list(reached), found.keys()) == ([program.pid], {"random-state"})


@pytest.mark.parametrize(
    ("shell", "code", "kinds"),
    [
        ('exec "$@" --name=$HOSTNAME', "", {"own-name"}),
        ('ME=$HOSTNAME exec "$@"', "me = os.environ['ME']", {"own-name"}),
        ('exec "$@" --host $POD_IP --peer ${POD_IP}1', "", set()),
        ('"$@" | cat; true', "", set()),
        ('"$@"; : $POD_IP', "", set()),
        ('for n in 1; do "$@"; : ${POD_IP}; done', "", {"stale-environment"}),
    ],
)
def test_shell_counts_only_for_what_it_passes_on(start, shell, code, kinds):
    assert start(code, shell=shell).found.keys() == kinds


def test_process_without_the_agent_is_wrong(start):
    found = start("", flags="-BI").found

    assert {kind: f.is_wrong for kind, f in found.items()} == {"random-state": True}


def test_finding_in_a_library_names_its_package(start):
    found = start("import rooms", rooms="me = os.environ['POD_IP']").found

    assert "in the package rooms" in found["own-name"].what


SEEDING = """
import copy, hashlib, random, secrets, time, types, uuid
import numpy as np
from numpy.random import RandomState, SeedSequence, default_rng
from random import Random

token = os.urandom(8).hex()
config = json.loads('{"seed": 20240101}')
GLOBAL = secrets.randbits(32)
def seeded(make, seed):
    return make(seed)
def digest(data):
    return int(hashlib.sha256(data).hexdigest(), 16) % 2**32
def fresh():
    return digest(os.urandom(8))
def reseeded(generator, *seed):
    generator.seed(*seed)
    return generator
def borrowed(module, get, put):
    state = get()
    module.seed(1)
    put(state)
    return module
def state(g):
    if isinstance(g, SeedSequence):
        return str(copy.deepcopy(g).spawn(1)[0].generate_state(2))
    get = getattr(g, "getstate", None) or getattr(g, "get_state", None)
    return str(get() if get else g.bit_generator.state)
hashed = digest(secrets.token_bytes())
kept = types.SimpleNamespace()
def kept_in(options):
    options.seed = getattr(options, "seed", fresh())
    return Random(options.seed)
free, fixed = default_rng(), default_rng(5)
made = {}
"""
DRAWN = [
    "Random()",
    "Random(os.urandom(64))",
    "Random(token)",
    "Random(uuid.uuid4().int)",
    "Random(time.time())",
    "Random(random.getrandbits(64))",
    "Random(open('/dev/urandom', 'rb').read(8))",
    "Random(fresh())",
    "Random(config.get('other', fresh()))",
    "Random(config.setdefault('new', fresh()))",
    "Random(config['seed'] + fresh())",
    "kept_in(kept)",
    "reseeded(Random(1))",
    "seeded(Random, hashed + 1)",
    "(lambda: Random(GLOBAL))()",
    "default_rng().spawn(2)[1]",
    "default_rng(free.integers(2**63))",
    "default_rng([secrets.randbits(32), 1])",
    "seeded(default_rng, int.from_bytes(os.urandom(4), 'little'))",
    "SeedSequence()",
    "RandomState()",
    "RandomState(GLOBAL % 2**31)",
    "reseeded(RandomState(1))",
]
CHOSEN = [
    "Random(42)",
    "Random('text')",
    "Random(config['seed'])",
    "Random(config.get('seed', secrets.randbits(32)))",
    "default_rng(config['seed'] or fresh())",
    "seeded(Random, config.get('seed', fresh()))",
    "Random(digest(b'name'))",
    "(lambda _: Random(config['seed']))(token)",
    "Random(int(time.time() // 86400))",
    "copy.deepcopy(Random(3))",
    "reseeded(Random(), 0)",
    "default_rng(0)",
    "default_rng(2**100 + 1)",
    "default_rng(7).spawn(2)[1]",
    "default_rng(fixed.integers(2**63))",
    "SeedSequence(config['seed'])",
    "RandomState(1234)",
    "reseeded(RandomState(), [1, 2])",
]


def reseeded(start, expressions, was_restored=False):
    program = start(SEEDING + "".join(f"made[{text!r}] = {text}\n" for text in expressions))
    if was_restored:
        program.restore()
        program.capture_again()
    states = "{text: state(generator) for text, generator in made.items()}"
    before = program.ask(states)
    program.restore()
    return [text for text, state in program.ask(states).items() if state != before[text]]


@pytest.mark.parametrize("was_restored", [False, True])
def test_generators_that_the_system_seeded_are_reseeded_and_no_others(start, was_restored):
    assert reseeded(start, CHOSEN + DRAWN, was_restored) == DRAWN


@pytest.mark.parametrize(
    ("expressions", "is_drawn"),
    [
        (["reseeded(random, os.urandom(64))", "reseeded(np.random)"], True),
        (["reseeded(random, 1)", "reseeded(np.random, config['seed'])"], False),
        (
            [
                "borrowed(random, random.getstate, random.setstate)",
                "borrowed(np.random, np.random.get_state, np.random.set_state)",
            ],
            True,
        ),
    ],
)
def test_shared_generators_follow_their_latest_seed(start, expressions, is_drawn):
    assert reseeded(start, expressions) == (expressions if is_drawn else [])


def test_openssl_takes_a_new_seed_in_a_process_without_the_agent(start):
    program = start("import ssl; ssl.RAND_bytes(1)", flags="-BI")

    def seed_times():
        with open(f"/proc/{program.pid}/mem", "rb", buffering=0) as memory:
            places = randomness._search(program.pid, memory.fileno(), randomness._LIMITS)
            return [os.pread(memory.fileno(), 8, at + 8) != bytes(8) for at in places]

    randomness.expire_openssl([program.pid])
    expired = seed_times()
    program.ask("ssl.RAND_bytes(1).hex()")

    assert (expired, seed_times()) == ([False, False], [True, True])


def test_oom_score_follows_the_new_pod_unless_the_process_set_its_own(start):
    pids = processes.tree(start("", shell='"$@"; true').pid)
    for pid, score in zip(pids, ("900", "950"), strict=True):
        with open(f"/proc/{pid}/oom_score_adj", "w") as file:
            file.write(score)

    oom_score.change(pids, 900, 990)

    assert list(map(oom_score.read, pids)) == [990, 950]
