"""python -m integration.bench [CASE...]: measure, write build/bench.json, and check the targets."""

import json
import statistics
import subprocess
import sys

from integration.bench import cases
from integration.node import enter, paths


def main():
    names = sys.argv[1:] or list(cases.CASES)
    if unknown := set(names) - set(cases.CASES):
        sys.exit(f"There is no case {min(unknown)}. The cases: {', '.join(cases.CASES)}")
    node = [sys.executable, "-m", "integration.node"]
    was_running = enter.is_running(enter.read_record())
    subprocess.run([*node, "up"], check=True)
    try:
        rows, targets = _measure(names)
    finally:
        if not was_running:
            subprocess.run([*node, "down"], check=True)
    (paths.REPO / "build").mkdir(exist_ok=True)
    (paths.REPO / "build/bench.json").write_text(json.dumps(rows, indent=2) + "\n")
    for text, is_met in targets:
        print(f"{'met   ' if is_met else 'MISSED'}  {text}")
    sys.exit(not all(is_met for _, is_met in targets))


def _measure(names):
    rows, targets = [], []
    for name in names:
        measure, judge = cases.CASES[name]
        medians = {}
        for variant, runs in measure().items():
            medians[variant] = median = statistics.median(runs)
            rows.append({"case": name, "variant": variant, "median_s": median, "runs": len(runs)})
            spread = f"{min(runs):.4g} to {max(runs):.4g}, {len(runs)} runs"
            print(f"{name:14} {variant:9} {median:9.4g} s  ({spread})", flush=True)
        targets += [(f"{name}: {text}", is_met) for text, is_met in judge(medians)]
    return rows, targets


main()
