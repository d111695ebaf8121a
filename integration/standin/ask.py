"""ask.py DRIVER_ROOT PID: what warmpod's GPU code makes of a process. Runs inside the node."""

import json
import os
import signal
import sys

from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.gpu import passes, users
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import DriverCall, DriverRequest
from warmpod.linux import procfs

PIDS = (int(sys.argv[2]),)


def survey():
    return [user.pid for user in users.survey(driver, PIDS, driver.inventory())]


def callable_pids():
    return passes.find(driver, users.speaking_our_protocol(PIDS, driver.inventory()))


def park():
    with passes.parked(driver, PIDS):
        return "parked"


def restore_with_a_map():
    pairs = ((f"GPU-{1:032x}", f"GPU-{2:032x}"),)
    return driver.ask(DriverRequest(DriverCall.RESTORE, PIDS, pairs=pairs)).results[PIDS[0]].code


def abandon_a_lock():
    driver.ask(DriverRequest(DriverCall.FIND, PIDS))
    os.kill(PIDS[0], signal.SIGSTOP)
    while not procfs.status(PIDS[0])["State"].startswith("T"):
        os.sched_yield()
    usual, driver.timeout = driver.timeout, 1
    try:
        driver.ask(DriverRequest(DriverCall.LOCK, PIDS, lock_timeout=1))
    finally:
        driver.timeout = usual
        os.kill(PIDS[0], signal.SIGCONT)


def unwind():
    passes.unwind(driver, PIDS)
    return "running"


answers = {}
with Driver(Settings().changed(gpu_driver_root=sys.argv[1], gpu_timeout=20)) as driver:
    for name in sys.argv[3:]:
        try:
            answers[name] = globals()[name]()
        except SnapshotError as refusal:
            answers[name] = f"{refusal.reason.value}: {refusal.detail}"
print(json.dumps(answers))
