"""The stages, in their order, with their time limits."""

import os
import sys

from integration.gpu_kit import layout
from integration.gpu_kit.runner import Stage

UNPACK, SURVEY, MODEL = "unpack", "survey", "model"
PRODUCT, DRIVER, STOCK, VARIANTS, CTR = "warmpod", "driver", "stock", "variants", "ctr"
RISKY = "risky"
DEFAULT = (PRODUCT, DRIVER, STOCK)
CHOICES = (*DEFAULT, VARIANTS, CTR)
# The default stages' limits add up to no more than this, with those of the stages before them.
USUAL_SECONDS = 510
# What a stage keeps back to report a step that has run out of time.
_MARGIN = 3
_PER_RISKY_CASE = 30


def of(kit, work, chosen, risky=()):
    """The chosen stages, and those that they need. `risky` names conformance cases."""

    def ours(module):
        name = f"integration.gpu_kit.{module}"
        return lambda seconds, _: [work.python, "-I", "-m", name, str(seconds - _MARGIN)]

    def unpack(seconds, _):
        return _on_machine([kit / layout.SOURCE], "gpu_kit.unpack", seconds - _MARGIN, kit)

    def conformance(cases):
        def command(seconds, record):
            machine = record["machine"]
            arguments = ["--out", work.lines, "--seconds", int(seconds - _MARGIN)]
            arguments += [f"--case={name}" for name in cases]
            arguments += ["--fake"] if record["rehearsal"] else []
            for name in ("driver_root", "other_libcuda"):
                if machine.get(name):
                    arguments += [f"--{name.replace('_', '-')}", machine[name]]
            return _on_machine([work.source, work.packages], "conformance", *arguments)

        return command

    stages = [
        Stage(UNPACK, unpack, 25),
        Stage(SURVEY, ours("survey"), 30),
        Stage(MODEL, ours("model"), 85),
        Stage(PRODUCT, ours("product"), 210),
        Stage(DRIVER, conformance(()), 70),
        Stage(STOCK, ours("stock"), 90),
        Stage(VARIANTS, ours("variants"), 260),
        Stage(CTR, ours("ctr"), 120),
        # Last, because it may leave the driver hung.
        Stage(RISKY, conformance(risky), 10 + _PER_RISKY_CASE * len(risky)),
    ]
    wanted = {UNPACK, SURVEY, *chosen}
    if set(chosen) - {DRIVER}:
        wanted.add(MODEL)
    if risky:
        wanted.add(RISKY)
    return [stage for stage in stages if stage.name in wanted]


def _on_machine(path, module, *arguments):
    """With the machine's own Python, which has torch."""
    path = [*path, *filter(None, [os.environ.get("PYTHONPATH")])]
    python = ["env", f"PYTHONPATH={':'.join(map(str, path))}", sys.executable]
    return [*python, "-m", f"integration.{module}", *map(str, arguments)]
