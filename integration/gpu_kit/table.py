"""The manual's tables of what has run on real GPUs."""

from collections import Counter

from integration.gpu_kit import record

BEGIN, END = "<!-- records -->", "<!-- /records -->"
NONE = "No run on a real GPU has been recorded."


def of(records):
    """`records` maps names to their content."""
    if not records:
        return NONE
    runs = [_run(name, data) for name, data in records.items()]
    headings = dict.fromkeys(heading for run in runs for heading in run)
    rows = [[heading, *(run.get(heading, "") for run in runs)] for heading in headings]
    times = [row for name, data in records.items() for row in _times(name, data)]
    head = ["Record", "Stage", "Step", "Seconds", "Phases"]
    return "\n\n".join(map(_markdown, [rows, [head, *times]] if times else [rows]))


def placed(page, text):
    before, _, rest = page.partition(BEGIN)
    if END not in rest:
        raise ValueError(f"the page lacks the lines {BEGIN} and {END}")
    return f"{before}{BEGIN}\n{text}\n{rest[rest.index(END) :]}"


def _run(name, data):
    versions, machine = data["versions"], data["machine"]
    gpus = Counter(gpu["model"] for gpu in data["hardware"]["gpus"])
    cases = Counter(case["verdict"] for case in data["conformance"])
    changes = ", with changes" if data["has_uncommitted_changes"] else ""
    return {
        "Record": f"[{name}](../integration/gpu_records/{name}.json)",
        "Date": data["started"][:10],
        "Commit": f"`{data['commit'][:7]}`{changes}",
        "GPU": ", ".join(f"{count} x {model}" for model, count in gpus.items()),
        "Driver": versions["driver"],
        "Kernel": versions.get("kernel", ""),
        "Workload": ", ".join([machine.get("model") or "None", *machine.get("parts", ())]),
        "Weights": record.weights(data),
        "Target": record.against_target(data),
        **{f"Stage {name}": _verdict(stage) for name, stage in data["stages"].items()},
        "Driver cases": ", ".join(f"{count} {verdict}" for verdict, count in sorted(cases.items())),
    }


def _verdict(stage):
    fine = (record.Verdict.PASSED, record.Verdict.OBSERVED)
    others = "; ".join(step["step"] for step in stage["steps"] if step["verdict"] not in fine)
    return stage["verdict"].capitalize() + (f" ({others})" if others else "")


def _times(name, data):
    for stage, step in record.timings(data):
        phases = step["phases"]
        yield [name, stage, step["step"], f"{sum(phases.values()):.2f}", record.described(phases)]


def _markdown(rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
