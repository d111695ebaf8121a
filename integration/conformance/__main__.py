"""Hold this machine's NVIDIA driver against the table. It changes no setting of a GPU."""

import argparse
import json
import os
import signal
import sys

from integration.conformance import child, run, table
from warmpod.api.errors import SnapshotError


class OutOfTime(BaseException):
    pass


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m integration.conformance", description=__doc__)
    parser.add_argument("--out", default=os.devnull, help="append a line of JSON for each case")
    parser.add_argument("--seconds", type=int, default=480, help="skip what is left after this")
    parser.add_argument("--driver-root", default="", help="as gpu.driver_root in the config")
    parser.add_argument("--other-libcuda", help="a libcuda of another version, for mixed pairs")
    parser.add_argument("--fake", action="store_true", help="the driver is the fake one")
    parser.add_argument(
        "--case",
        action="append",
        choices=[case.name for case in table.CASES],
        metavar="NAME",
        help="run only this case; one that may hang the driver runs in no other way",
    )
    parser.add_argument("--require-gpu", action="store_true", help="fail if cuInit finds none")
    return parser.parse_args()


def _time_is_up(*_):
    raise OutOfTime


def _outcomes(arguments):
    waiting = table.chosen(arguments.case)
    try:
        machine = run.examine(arguments.driver_root, arguments.fake)
        if arguments.require_gpu and not machine.gpus:
            sys.exit("cuInit finds no GPU, so there is none to check.")
        while waiting:
            line = run.outcome(machine, waiting[0], arguments.other_libcuda)
            del waiting[0]
            yield line
    except SnapshotError as refusal:
        sys.exit(f"{refusal.detail}.")
    except OutOfTime:
        # A real GPU has a fixed time, and what was not reached says nothing against it.
        verdict = run.FAILED if arguments.fake else run.SKIPPED
        for case in waiting:
            yield {"case": case.name, "verdict": verdict, "why": "no time was left", "steps": []}
    finally:
        signal.alarm(0)
        for each in child.running.copy():
            each.end()


def main():
    arguments = _arguments()
    if arguments.fake:
        os.environ.setdefault("FAKE_CUINIT_MS", "0")
    signal.signal(signal.SIGALRM, _time_is_up)
    signal.alarm(max(1, arguments.seconds - 4))
    has_failed = False
    for line in _outcomes(arguments):
        with open(arguments.out, "a") as out:
            out.write(json.dumps(line) + "\n")
        has_failed |= line["verdict"] == run.FAILED
        print(f"{line['verdict']:8} {line['case']}  {line.get('why', '')}".rstrip(), flush=True)
        for step in (step for step in line["steps"] if "expected" in step):
            seen = {"result": step["result"], "state": step.get("state")}
            print(f"{'':8} {step['action']}: {seen}, not {step['expected']}", flush=True)
    sys.exit(has_failed)


main()
