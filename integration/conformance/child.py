"""A process that answers lines with lines of JSON, and may never answer."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# Every child that has not been ended yet.
running = []


class Child:
    def __init__(self, script, *arguments, variables=None):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-B", Path(__file__).with_name(script), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            env={**os.environ, **(variables or {})},
        )
        self.pid = self._process.pid
        # Those that it has started, once it has named them.
        self.others = []
        running.append(self)

    def send(self, line):
        self._process.stdin.write(f"{line}\n".encode())

    def answer(self, seconds):
        """Raises TimeoutError."""
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            raise TimeoutError(f"no answer within {seconds} s")
        if not (line := self._process.stdout.readline()):
            self._errors.seek(0)
            raise ChildProcessError(f"it exited: {self._errors.read().decode()[-400:]}")
        return json.loads(line)

    def end(self):
        if self not in running:
            return
        running.remove(self)
        for pid in self.others:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.kill()
        # A process inside the driver may not die at once.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
        self._errors.close()
