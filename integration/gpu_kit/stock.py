"""Stock CRIU and the driver's own calls, on processes in no container.

Its times are those that warmpod's are compared with.
"""

import os
import signal
import socket
import subprocess
from contextlib import suppress

from integration.gpu_kit import observe, servers, steps
from integration.gpu_kit.driver_calls import Caller
from integration.gpu_kit.steps import Failure
from warmpod.lifecycle.timings import Clock
from warmpod.linux import processes, syscalls

_NEEDS = ("criu", "mount-namespace")


class Stock:
    def __init__(self, run):
        self._run, self._images = run, run.work.scratch / "images"
        self._variables = servers.variables(run, run.work.workload)
        self._caller = Caller(run.machine["python"], run.work.source, self._variables)
        self._pid = self._answer = self._pipe = None
        self._paused = {}
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            self._port = unused.getsockname()[1]

    def initialise(self, found):
        self._caller.call("cuInit", 0, found)

    def start(self, found):
        work, clock = self._run.work, Clock()
        with syscalls.closing(servers.output_pipe()) as output:
            self._pipe = os.readlink(syscalls.through(output))
            # In a session of its own, or CRIU would want a terminal.
            self._donor = subprocess.Popen(
                servers.serving(self._run, work.workload, work.model, self._port),
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._pid = self._donor.pid
        self._answer = found["answer"] = servers.ask(self._pid, self._port)
        found["phases"] = servers.cold_phases(self._answer, clock)
        servers.require_sound(self._answer)
        found["processes"] = list(map(observe.process, self._answer["cuda_pids"]))

    def checkpoint(self, found):
        servers.ask(self._pid, self._port, "/release")
        clock = Clock()
        self._calls(found, clock, "Lock", "Checkpoint")
        self._paused = clock.phases
        found["processes"] = list(map(observe.process, self._answer["cuda_pids"]))

    def dump(self, found):
        clock = Clock()
        self._criu("dump", "--tree", self._pid, "--leave-running")
        clock("dump")
        found["phases"] = self._paused | clock.phases
        found["size"] = sum(path.stat().st_size for path in self._images.iterdir())

    def resume(self, found, clock=None):
        clock = clock or Clock()
        found["phases"] = clock.phases
        self._calls(found, clock, "Restore", "Unlock")
        servers.ask(self._pid, self._port, "/allocate")
        clock("cache")
        found["answer"] = servers.ask(self._pid, self._port)
        clock("first answer")
        servers.require_same(self._answer, found["answer"])

    def restore(self, found):
        # The copy needs the same pids. Parents die first, so this process adopts their children.
        for pid in processes.tree(self._pid):
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        clock = Clock()
        with syscalls.closing(servers.output_pipe()) as output:
            inherit = ["--inherit-fd", f"fd[{output}]:{self._pipe}"]
            self._criu("restore", "--restore-detached", *inherit, keep=[output])
        clock("criu")
        self.resume(found, clock)

    def _calls(self, found, clock, *names):
        for name in names:
            for pid in self._answer["cuda_pids"]:
                self._caller.call(name, pid, found)
            clock(name.lower())

    def _criu(self, action, *arguments, keep=()):
        (no_plugins := self._run.work.scratch / "no-plugins").mkdir(exist_ok=True)
        self._images.mkdir(exist_ok=True)
        log = self._run.work.scratch / f"{action}.log"
        command = ["criu", action, "--no-default-config", "--images-dir", self._images]
        command += ["--libdir", no_plugins, "--log-file", log, "-v4", "--manage-cgroups=ignore"]
        command += ["--tcp-established", "--network-lock=skip", "--file-locks", "--ext-unix-sk"]
        command += ["--link-remap", "--ghost-limit=512M"] if action == "dump" else []
        with self._run.criu_log_kept_on_failure(log):
            child = subprocess.Popen(list(map(str, [*command, *arguments])), pass_fds=keep)
            if child.wait():
                lines = log.read_text(errors="replace").splitlines() if log.exists() else []
                errors = [line for line in lines if "Error" in line]
                raise Failure(f"criu {action} failed: {' | '.join(errors[:5])}")


def stage(run):
    stock = Stock(run)
    with run.step("cold start", 70) as found:
        stock.start(found)
    if not run.passed("cold start"):
        return
    with run.step("cuInit in the caller", 20) as found:
        stock.initialise(found)
    with run.step("the driver's checkpoint", 40) as found:
        stock.checkpoint(found)
    if not run.passed("the driver's checkpoint"):
        return
    with run.step("capture", 45, _NEEDS) as found:
        stock.dump(found)
    # Even where CRIU cannot work, this shows the driver's own round trip.
    with run.step("the donor goes on", 30) as found:
        stock.resume(found)
    if run.passed("capture"):
        with run.step("restore", 45, _NEEDS) as found:
            stock.restore(found)


if __name__ == "__main__":
    steps.run(stage)
