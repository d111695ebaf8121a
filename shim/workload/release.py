"""Tell a workload that uses the control directory to go on, when no capture will do so."""

import os

from warmpod.lifecycle import messages, steps
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.linux.syscalls import closing
from warmpod.shim.oci.runc import Runc
from warmpod.shim.supervision import Supervision
from warmpod.shim.workload import control

_POLL = 0.1


def main(folder: StateDir, supervision: Supervision) -> None:
    steps.begin(Step.RELEASE)
    control_dir = folder.read_plan().container.control_dir
    if init := Runc(folder).pid():
        with closing(os.pidfd_open(init)) as exited:
            # A workload may clear the directory when it starts, so an early answer would be lost.
            while not control.is_ready(init, control_dir):
                if supervision.wait(exited, _POLL):
                    break
            else:
                control.release(folder, init, control_dir)
    supervision.say(messages.Done())
