"""The rungs, in their order, with their shares of the time."""

import os
import sys

from integration.gpu_kit import layout
from integration.gpu_kit.ladder import Rung

SURVEY, CONFORMANCE, STOCK = "0 survey", "1 driver", "2 stock CRIU"
CTR, PRODUCT, RISKY = "3 ctr path", "4 warmpod", "1 driver, risky cases"
# What a rung keeps back to report a step that has run out of time.
_MARGIN = 3


def of(kit, work):
    def ours(module, python=work.python):
        name = f"integration.gpu_kit.{module}"
        return lambda seconds, _: [python, "-I", "-m", name, str(seconds - _MARGIN)]

    def unpack(seconds, _):
        return _on_machine([kit / layout.SOURCE], "gpu_kit.unpack", seconds - _MARGIN, kit)

    def conformance(only):
        def command(seconds, record):
            machine = record["machine"]
            arguments = ["--out", work.lines, "--seconds", int(seconds - _MARGIN), "--only", only]
            arguments += ["--fake"] if record["rehearsal"] else []
            for name in ("driver_root", "other_libcuda"):
                if machine.get(name):
                    arguments += [f"--{name.replace('_', '-')}", machine[name]]
            return _on_machine([work.source, work.packages], "conformance", *arguments)

        return command

    return [
        Rung("unpack", unpack, most=45),
        Rung(SURVEY, ours("survey"), most=60),
        # Before rung 1, which then does not pay for the first import of torch from a cold disk.
        Rung("model", ours("model"), most=130),
        Rung(CONFORMANCE, conformance("safe"), most=95, least=10, reserved=50),
        Rung(STOCK, ours("stock"), most=110, least=15, reserved=60),
        Rung(CTR, ours("ctr"), most=80, least=25),
        Rung(PRODUCT, ours("product"), most=260, least=15, reserved=190),
        # Last, because it may leave the driver hung.
        Rung(RISKY, conformance("risky"), most=65, least=10, reserved=25),
    ]


def _on_machine(path, module, *arguments):
    """With the machine's own Python, which has torch."""
    path = [*path, *filter(None, [os.environ.get("PYTHONPATH")])]
    python = ["env", f"PYTHONPATH={':'.join(map(str, path))}", sys.executable]
    return [*python, "-m", f"integration.{module}", *map(str, arguments)]
