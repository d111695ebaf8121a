"""python -m integration.bench [CASE...]: measure, write build/bench.json, and check the targets."""

import json
import statistics
import subprocess
import sys
from functools import partial

from integration import cluster, timing
from integration.bench import (
    bulk,
    kubectl,
    load,
    plot,
    resume,
    shapes,
    sleep,
    starts,
    stores,
    stream,
)
from integration.node import enter, paths

CASES = {
    case.__name__.replace("_", "-"): case
    for case in (
        starts.model_server,
        starts.scale_up,
        starts.model_throughput,
        starts.model_files,
        starts.many_gpus,
        starts.gpu_zeros,
        starts.gpu_bulk,
        shapes.chart_shapes,
        shapes.startup_probe,
        shapes.copied_weights,
        bulk.bulk_cached,
        bulk.bulk_idle,
        bulk.bulk_disk,
        bulk.bulk_slow_disk,
        bulk.bulk_shared,
        bulk.bulk_sizes,
        bulk.capture_pause,
        bulk.four_restores,
        bulk.designs,
        sleep.wake,
        sleep.sleep_requests,
        sleep.sleep_turns,
        sleep.awake_throughput,
        sleep.watch_cost,
        stream.stream,
        resume.resume,
        resume.periodic_save,
        stores.fetch,
        stores.lookup,
        kubectl.kubectl_ls,
        kubectl.reporting,
        load.full_node,
        load.cycles,
        # It reads the proxy's peak over all cases before it, which a crash would forget.
        starts.cri_call,
        load.crash,
    )
}


def main():
    names = sys.argv[1:] or list(CASES)
    if unknown := set(names) - set(CASES):
        sys.exit(f"There is no case {min(unknown)}. The cases: {', '.join(CASES)}")
    node = [sys.executable, "-m", "integration.node"]
    was_running = enter.is_running(enter.read_record())
    subprocess.run([*node, "up"], check=True)
    try:
        with cluster.relayed():
            rows, targets, phases = _measure(names)
    finally:
        if not was_running:
            subprocess.run([*node, "down"], check=True)
    (paths.REPO / "build").mkdir(exist_ok=True)
    (paths.REPO / "build/bench.json").write_text(json.dumps(rows, indent=2) + "\n")
    if phases:
        plot.draw(phases, paths.REPO / "build/phases.svg")
    print(f"{sum(targets)} of {len(targets)} targets are met")
    sys.exit(not all(targets))


def _measure(names):
    rows, targets, phases = [], [], {}
    for name in names:
        namespace = cluster.Namespace()
        try:
            found = CASES[name](namespace, partial(_record, rows, name))
            for text, is_met in found:
                targets.append(is_met)
                print(f"{name:16} {'met' if is_met else 'MISSED':9} {text}", flush=True)
            if name in plot.CASES:
                phases[name] = plot.median_phases(namespace)
                print(f"{name:16} phases    {phases[name]}", flush=True)
        finally:
            namespace.delete()
            cluster.run("rm", "-rf", "/var/lib/stock")
            cluster.wait_for(lambda: not timing.addresses(), "the pods to go")
    return rows, targets, phases


def _record(rows, case, variants):
    medians = {variant: statistics.median(runs) for variant, runs in variants.items()}
    for variant, runs in variants.items():
        median = medians[variant]
        rows.append({"case": case, "variant": variant, "median_s": median, "runs": len(runs)})
        spread = f"{min(runs):.4g} to {max(runs):.4g}, {len(runs)} runs"
        print(f"{case:16} {variant:9} {median:9.4g} s  ({spread})", flush=True)
    return medians


main()
