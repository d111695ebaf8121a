"""The checks of `make gpu-check`. The tests run them on the stand-in too, so that both agree."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpu import devices, job, passes, support
from gpu.client import Driver
from gpu.messages import JOB_VARIABLE, Call, ProcessState, Request
from warmpod.errors import Refusal
from warmpod.reasons import Reason
from warmpod.units import format_size

# For each line that it reads, it prints the digest of a result that depends on its GPU memory.
PYTORCH = """
import hashlib, sys, torch
weights = [torch.randn(4096, 4096, device="cuda") for _ in range(16)]
start = torch.randn(8, 4096, device="cuda")
def forward():
    value = start
    for layer in weights:
        value = torch.tanh(value @ layer / 64)
    return value
forward()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    replayed = forward()
for _ in sys.stdin:
    graph.replay()
    both = torch.cat([forward(), replayed]).cpu()
    print(hashlib.sha256(repr(both.tolist()).encode()).hexdigest(), flush=True)
"""
SHARING = [sys.executable, str(Path(__file__).parent / "workloads/gpu_digest.py"), "shared"]
TIME_LIMIT = 480
CALL_LIMIT = 30


class Subject:
    def __init__(self, command, gpu_count, **variables):
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpu_count)))}
        environment |= variables
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, bufsize=0, env=environment
        )
        self.pids = (self.process.pid,)

    def ask(self):
        self.process.stdin.write(b"\n")

    def answer(self, seconds):
        is_ready = select.select([self.process.stdout], [], [], seconds)[0]
        return self.process.stdout.readline() if is_ready else None

    def result(self, seconds=CALL_LIMIT):
        self.ask()
        return self.answer(seconds)

    def memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return (
            sum(int(status.partition(name)[2].split()[0]) for name in ("RssAnon:", "RssShmem:"))
            << 10
        )

    def device_files(self):
        links = []
        for fd in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                links.append(os.readlink(fd))
        return [link for link in links if "/dev/nvidia" in link or "device memory" in link]


class Report:
    def __init__(self):
        self.failures = 0

    def check(self, claim, holds, seen=""):
        self.failures += not holds
        print(
            f"{'ok  ' if holds else 'FAIL'}  {claim}{f' ({seen})' if seen != '' else ''}",
            flush=True,
        )

    @contextmanager
    def timed(self, what):
        started = time.monotonic()
        yield
        print(f"time  {what}: {time.monotonic() - started:.3f} s", flush=True)


def run(command):
    """Returns the exit status."""
    report = Report()
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(TIME_LIMIT)
    with Driver(CALL_LIMIT) as driver:
        try:
            inventory = driver.inventory()
        except Refusal as refusal:
            return f"gpu-check: no GPU can be used: {refusal.detail}."
        if not inventory.devices:
            return "gpu-check: NVML finds no GPU."
        gpus = tuple(device.gpu for device in inventory.devices)
        print(
            f"{len(gpus)} x {gpus[0].model}, driver {inventory.driver}, kernel {os.uname().release}"
        )
        subject = Subject(command, len(gpus))
        try:
            with report.timed("cuInit in the helper"):
                driver.ask(Request(Call.INIT))
            _check_all(report, driver, subject, gpus)
            _check_several(report, driver, command, gpus)
            _check_job(report, driver, inventory.driver, gpus)
        except (Refusal, TimeoutError, BrokenPipeError) as error:
            report.check("the checks ran to their end", False, getattr(error, "detail", error))
        finally:
            subject.process.kill()
    print(f"{report.failures} checks failed" if report.failures else "All checks passed")
    return int(report.failures > 0)


def _out_of_time(*_):
    raise TimeoutError(f"{TIME_LIMIT} s have passed")


def _check_all(report, driver, subject, gpus):
    with report.timed("cold start"):
        expected = subject.result(120)
    report.check("the workload gives one result twice", expected and subject.result() == expected)
    found = passes.find(driver, [os.getpid(), *subject.pids])
    report.check("the CUDA process is found, and no other", found == subject.pids)
    try:
        support.require_processes(
            [Path(f"/proc/{subject.process.pid}/maps").read_text()], 1, False, {}
        )
        mistake = ""
    except Refusal as refusal:
        mistake = refusal.detail
    report.check("ordinary GPU memory is not taken for managed memory", not mistake, mistake)
    _check_each_step(report, driver, subject, gpus, expected)
    with report.timed("gpu.passes.parked, there and back"), passes.parked(driver, subject.pids):
        pass
    report.check("the result is the same after a second round trip", subject.result() == expected)
    _check_remaps(report, driver, subject, gpus, expected)
    _check_stopped_process(report, driver, subject, expected)


def _call(driver, subject, call, **arguments):
    (result,) = driver.ask(Request(call, subject.pids, **arguments)).results.values()
    return result


def _check_each_step(report, driver, subject, gpus, expected):
    def step(call, state):
        with report.timed(call.value):
            code = _call(driver, subject, call, lock_timeout=10).code
        if code:
            raise Refusal(Reason.GPU_FAILED, f"{call.value} gave error {code}")
        now = _call(driver, subject, Call.STATE).value
        report.check(f"it leaves the process {state.name.lower()}", now == state)

    for call in (Call.CHECKPOINT, Call.RESTORE, Call.UNLOCK):
        code = _call(driver, subject, call).code
        report.check(f"{call.value} refuses a running process with 401", code == 401, code)
    estimate, before = (
        sum(devices.memory_of(subject.pids, gpus, driver.inventory())),
        subject.memory(),
    )
    report.check("the process holds device files, which CRIU cannot dump", subject.device_files())
    step(Call.LOCK, ProcessState.LOCKED)
    subject.ask()
    report.check("CUDA calls wait while it is locked", subject.answer(1) is None)
    step(Call.CHECKPOINT, ProcessState.CHECKPOINTED)
    grown = subject.memory() - before
    seen = f"{format_size(max(0, grown))}, estimated {format_size(estimate)}"
    report.check(
        "GPU memory moves into its RAM, within our estimate",
        0 < grown <= estimate + (64 << 20),
        seen,
    )
    report.check(
        "it holds no device file now", not subject.device_files(), " ".join(subject.device_files())
    )
    listed = any(subject.process.pid in device.processes for device in driver.inventory().devices)
    report.check("NVML no longer lists it", not listed)
    report.check("it is still found", passes.find(driver, subject.pids) == subject.pids)
    step(Call.RESTORE, ProcessState.LOCKED)
    step(Call.UNLOCK, ProcessState.RUNNING)
    report.check(
        "the call that waited gives the same result", subject.answer(CALL_LIMIT) == expected
    )


def _check_remaps(report, driver, subject, gpus, expected):
    maps = {"itself": tuple((gpu.uuid, gpu.uuid) for gpu in gpus)}
    if len(gpus) > 1:
        maps["the next GPU"] = _rotation(gpus)
    else:
        print("skip  a move to another GPU needs two")
    for target, pairs in maps.items():
        for call in (Call.LOCK, Call.CHECKPOINT):
            _call(driver, subject, call, lock_timeout=10)
        passes.resume(driver, subject.pids, pairs)
        report.check(
            f"the result is the same with each GPU mapped to {target}", subject.result() == expected
        )


def _check_stopped_process(report, driver, subject, expected):
    subject.process.send_signal(signal.SIGSTOP)
    os.waitpid(subject.process.pid, os.WUNTRACED)
    with Driver(CALL_LIMIT) as impatient:
        impatient.ask(Request(Call.INIT))
        impatient.timeout = 3
        try:
            has_worked = _call(impatient, subject, Call.LOCK, lock_timeout=1).code == 0
        except Refusal:
            has_worked = False
    subject.process.send_signal(signal.SIGCONT)
    report.check(
        "the process's own thread does the work, so a stopped one cannot be locked", not has_worked
    )
    passes.unwind(driver, subject.pids)
    report.check("it runs on after a call was abandoned", subject.result() == expected)


def _check_several(report, driver, command, gpus):
    with ExitStack() as stack:
        subjects = [Subject(command, len(gpus)) for _ in range(3)]
        for subject in subjects:
            stack.callback(subject.process.kill)
        expected = [subject.result(120) for subject in subjects]
        pids = tuple(subject.process.pid for subject in subjects)
        with report.timed("three processes at once, there and back"):
            for call in (Call.LOCK, Call.CHECKPOINT):
                driver.ask(Request(call, pids, lock_timeout=10))
            passes.resume(driver, pids, _rotation(gpus))
        seen = [subject.result() for subject in subjects]
        report.check("each of three processes keeps its result", all(expected) and seen == expected)


def _check_job(report, driver, version, gpus):
    if not job.is_possible(version):
        print(f"skip  shared GPU memory needs driver {support.JOBS}, and {job.PROGRAM} on PATH")
        return
    with tempfile.NamedTemporaryFile() as file, ExitStack() as stack:
        job.initialise(file.fileno())
        subject = Subject(SHARING, len(gpus), **{JOB_VARIABLE: file.name})
        stack.callback(subject.process.kill)
        expected, parent = subject.result(60), subject.process.pid
        child = int(Path(f"/proc/{parent}/task/{parent}/children").read_text())
        pids = passes.find(driver, [parent, child])
        with Driver(CALL_LIMIT, job=file.fileno()) as in_job, passes.parked(in_job, pids):
            pass
        is_kept = len(pids) == 2 and expected and subject.result() == expected
        report.check("a process of a job still reads another's GPU memory", is_kept)


def _rotation(gpus):
    pairs = zip(gpus, (*gpus[1:], gpus[0]), strict=True)
    return tuple((old.uuid, new.uuid) for old, new in pairs if len(gpus) > 1)
