"""Where the time of a restore goes, from the pods' own events."""

import re
import statistics

from matplotlib import rc_context
from matplotlib.figure import Figure

from integration import cluster

CASES = ("model-server", "bulk-cached", "bulk-disk", "bulk-shared")
_PHASES = ("plan", "launch", "files", "criu", "memory", "gpu", "hooks")


def median_phases(namespace):
    selector = "fieldSelector=reason=SnapshotRestored"
    events = cluster.api(f"namespaces/{namespace.name}/events?{selector}")["items"]
    runs = [dict(re.findall(r"(\w+) ([\d.]+) s", event["message"])) for event in events]
    return {name: statistics.median(float(run.get(name, 0)) for run in runs) for name in _PHASES}


def draw(cases, file):
    figure = Figure(figsize=(8, 1.4 + 0.4 * len(cases)), layout="constrained")
    axes, ends = figure.subplots(), [0] * len(cases)
    for name in _PHASES:
        if any(widths := [phases[name] for phases in cases.values()]):
            axes.barh(list(cases), widths, left=ends, label=name)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.invert_yaxis()
    axes.set_xlabel("Seconds from StartContainer, medians")
    figure.legend(loc="outside upper center", ncols=len(_PHASES), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "phases"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
