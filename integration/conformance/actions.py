"""The actions of the table's steps, on one subject."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from typing import NamedTuple

from integration.conformance import table
from integration.conformance.child import Child
from integration.gpu_kit import observe
from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.gpu import devices, job, passes, users
from warmpod.gpu.client import Driver
from warmpod.gpu.libraries import Libraries
from warmpod.gpu.messages import JOB_VARIABLE, ProcessState, Storage
from warmpod.linux import procfs

CALLS = {
    "find": "GetRestoreThreadId",
    "state": "GetState",
    "lock": "Lock",
    "checkpoint": "Checkpoint",
    "restore": "Restore",
    "unlock": "Unlock",
}
# Seconds: for a call that should return, for a process to start, and to tell that a call hangs.
_PATIENCE, _START, _HANG = 40, 90, 3
# What the driver and the measurement may add to the copy.
_SLACK = 64 << 20


class Machine(NamedTuple):
    libraries: Libraries
    settings: Settings
    # Empty if cuInit finds none.
    gpus: tuple
    is_persistent: bool
    is_fake: bool


class Actions(ExitStack):
    """`libcudas` are those of the subject and of the caller."""

    def __init__(self, machine, case, libcudas):
        super().__init__()
        self._machine, self._case, (self._subjects, self._callers) = machine, case, libcudas
        self._caller = self._filler = self._job = None
        self._has_initialised = self._is_asked = False
        self._variables = {"ZEROS_MIB": "64" if machine.is_fake else "8192"}
        # For the record: the last call's arguments and its own code.
        self.details = {}

    def start(self):
        words = self._case.subject.split()
        if "job" in words:
            words.remove("job")
            self._job = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
            job.initialise(self._job.fileno(), self._machine.settings.gpu.driver_root)
            self._variables[JOB_VARIABLE] = self._job.name
        self._subject, self._report = self._start_subject(words)
        self.pids = tuple(self._report["pids"])
        self._resident = sum(map(procfs.resident_bytes, self.pids))
        self._estimate = sum(devices.memory_of(self.pids, self._machine.gpus, self.inventory()))

    def do(self, step):
        self._limit = _HANG if step.result == table.HANGS else _PATIENCE
        self.details = {}
        if step.action in CALLS:
            return self._call(step.action)
        return getattr(
            self, "_" + "".join(c if c.isalnum() else "_" for c in step.action.lower())
        )()

    def state(self):
        self._limit = _PATIENCE
        code, value = self._ask("cuCheckpointProcessGetState", self.pids[0])
        return f"error {code}" if code or value > 3 else ProcessState(value).name.lower()

    def inventory(self):
        with self._driver() as driver:
            return driver.inventory()

    def _start_subject(self, words):
        variables = self._variables | self._case.variables
        nvml = self._machine.libraries.nvml
        subject = Child("subject.py", self._subjects, nvml, *words, variables=variables)
        self.callback(subject.end)
        report = subject.answer(_START)
        subject.others = [pid for pid in report["pids"] if pid != subject.pid]
        return subject, report

    def _driver(self):
        return Driver(self._machine.settings, self._job and self._job.fileno())

    def _ask(self, function, pid=0, argument=None):
        if not self._caller:
            self._caller, self._has_initialised = Child("caller.py", self._callers), False
            self.callback(self._caller.end)
            self._caller.answer(_START)
        self._caller.send(json.dumps([function, pid, argument]))
        try:
            return self._caller.answer(self._limit)
        except TimeoutError:
            self._caller.end()
            self._caller = None
            return table.HANGS, 0

    def _call(self, name, argument=None, needs_init=True):
        """On each of the subject's processes, until one fails."""
        if name == "restore" and needs_init and not self._has_initialised and self._machine.gpus:
            self._has_initialised = self._ask("cuInit")[0] == 0
        for pid in self.pids:
            code, _ = self._ask(f"cuCheckpointProcess{CALLS[name]}", pid, argument)
            self.details = {"argument": argument, "code": code}
            if code:
                return code if code in {*table.CODES, table.HANGS} else table.GARBAGE
        return 0

    def _command(self, word):
        self._subject.send(word)
        return self._subject.answer(_PATIENCE)

    def _product(self, work):
        with self._driver() as driver:
            try:
                return work(driver)
            except SnapshotError as refusal:
                self.details = {"refusal": refusal.detail}
                return "refused"

    def _restore_mapped(self, shift, count=None):
        names = [gpu.uuid for gpu in self._machine.gpus]
        pairs = list(zip(names, names[shift:] + names[:shift], strict=True))
        return self._call("restore", pairs[:count])

    def _restore_in_place(self):
        return self._restore_mapped(0)

    def _restore_elsewhere(self):
        return self._restore_mapped(1)

    def _restore_with_half_a_map(self):
        return self._restore_mapped(1, count=1)

    def _restore_without_cuinit_if_persistent(self):
        result = self._call("restore", needs_init=not self._machine.is_persistent)
        self.details["is_persistent"] = self._machine.is_persistent
        return result

    def _lock_briefly(self):
        self._ask("cuCheckpointProcessGetState", self.pids[0])
        self._command("launch")
        return self._call("lock", 200)

    def _cuinit(self):
        return self._report["cuInit"]

    def _exit(self):
        self._subject.end()

    def _stop(self):
        os.kill(self._subject.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._subject.pid, os.WSTOPPED | os.WNOWAIT)

    def _continue(self):
        os.kill(self._subject.pid, signal.SIGCONT)

    def _holds_device_files(self):
        paths = set()
        for pid in self.pids:
            paths |= procfs.open_paths(pid) | {mapping.path for mapping in procfs.mappings(pid)}
        return any(path.startswith("/dev/nvidia") for path in paths)

    def _is_listed_by_nvml(self):
        return any(self.pids[0] in device.processes for device in self.inventory().devices)

    def _has_grown_by_nvml_s_estimate_at_most(self):
        grown = sum(map(procfs.resident_bytes, self.pids)) - self._resident
        self.details = {"grown": grown, "estimate": self._estimate}
        return 0 < grown <= self._estimate + _SLACK

    def _has_to_wait(self):
        self._subject.send("digest")
        try:
            self._subject.answer(0.5)
        except TimeoutError:
            self._is_asked = True
        return self._is_asked

    def _has_the_same_bytes(self):
        # After a failed step it would never answer, and a real GPU's time is short.
        if self.state() != table.RUNNING:
            return False
        now = self._subject.answer(_PATIENCE) if self._is_asked else self._command("digest")
        self._is_asked = False
        return now == self._report["digest"]

    def _drop_zero_pages(self):
        self.details = self._command("drop")

    def _drop_zero_pages_and_fault_them_in(self):
        self.details = self._command("drop_and_fault_in")

    def _make_the_cache_again(self):
        return self._command("make_cache")

    def _map_the_copy_from_a_file(self):
        self.details = self._command("map_from_file")

    def _look_at_its_threads(self):
        """Whether a call that waits for the driver shows from outside the process."""
        self.details = {"threads": observe.waits(self.pids[0])}

    def _fill_the_gpu(self):
        self._filler, _ = self._start_subject(["init", "context", "fill"])

    def _empty_the_gpu(self):
        self._filler.end()

    def _survey(self):
        def survey(driver):
            return "taken" if users.survey(driver, self.pids, driver.inventory()) else "left out"

        return self._product(survey)

    def _unwind(self):
        return self._product(lambda driver: passes.unwind(driver, self.pids) or "ok")

    def _save_and_load(self):
        machine = self._machine
        command = [sys.executable, "-m", "integration.conformance.copies", machine.libraries.cuda]
        command += [machine.gpus[0].uuid, "72" if machine.is_fake else "4096"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE)
        self.details = json.loads(done.stdout or "{}") or {"error": done.stderr[-1000:]}
        return self.details.get("is_same", False)

    def _park_in_files_and_unwind(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        gpus = tuple(gpu.uuid for gpu in self._machine.gpus)
        return self._park_and_unwind(Storage(gpus, folder, self.pids))

    def _park_and_unwind(self, storage=None):
        def there_and_back(driver):
            with passes.parked(driver, self.pids, storage):
                return "ok"

        return self._product(there_and_back)
