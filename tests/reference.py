"""make reference: write docs/reference from the code's own names, defaults and docstrings."""

import argparse
import ast
import inspect
import itertools
import re
from pathlib import Path

import msgspec
from prometheus_client.metrics import MetricWrapperBase

from warmpod.api import annotations, config, events
from warmpod.api.settings import Settings
from warmpod.api.units import format_size
from warmpod.cli import main as node_commands
from warmpod.cli.kubectl import main as plugin_commands
from warmpod.cri_proxy.status import metrics
from warmpod.cri_proxy.status.counters import Totals
from warmpod.cri_proxy.status.disk_use import DiskUse
from warmpod.shim.survey import known
from warmpod.snapshot import hazards

TOP = Path(__file__).parents[1]
FOLDER = TOP / "docs/reference"
NOTICE = "<!-- Written by `make reference`. Edit the code, or tests/reference.py. -->"


def docstrings(kind):
    """The string that follows each attribute of a class, on one line."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    found = {}
    for attribute, after in itertools.pairwise(definition.body):
        if isinstance(after, ast.Expr):
            target = attribute.targets[0] if isinstance(attribute, ast.Assign) else attribute.target
            found[target.id] = " ".join(after.value.value.split())
    return found


def table(headings, rows):
    def line(cells):
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def sentence(text):
    return text[0].upper() + text[1:].removesuffix(".") + "."


def annotations_page():
    meanings = docstrings(annotations.Annotations)
    rows = [
        (f"`{annotations.PREFIX}{name}`", meanings[annotations.field_of(name)])
        for name in annotations.NAMES
    ]
    return f"""# Annotations

Put these on the pod. In a Deployment, they go under `spec.template.metadata`. Without
`warmpod.io/snapshot` or `warmpod.io/from`, any other annotation is an error.

Other pages explain [hooks](../details/hooks.md), [the ready signal](../details/probes.md),
[the fingerprint](../details/matching.md), [the kinds of finding](findings.md),
[sleep](../details/sleep.md) and [sharing GPU memory](../details/gpu.md).

Keywords ignore letter case and surrounding spaces. A value may have up to
{annotations.MAX_VALUE_LENGTH:,} characters, and a list up to {annotations.MAX_LIST_ITEMS} items.
If an annotation is unknown or has a bad value, the pod starts cold and its event says which.
`warmpod check` finds such mistakes in a manifest.

{table(("Annotation", "Meaning"), rows)}"""


def sample_values():
    """As the sample config writes them. A test checks that they are the defaults."""
    values, section = {}, ""
    for line in (TOP / "configs/config.toml").read_text().splitlines():
        if heading := re.fullmatch(r"\[(\w+)\]", line):
            section = f"{heading[1]}."
        elif setting := re.fullmatch(r"(\w+) = (.*)", line):
            values[section + setting[1]] = f"`{setting[2]}`"
    return values


def config_page():
    sections = {field.name: field.type for field in msgspec.structs.fields(Settings)}
    defaults, rows = sample_values(), []
    for key, (_, rule) in config.KEYS.items():
        section, _, name = key.rpartition(".")
        meaning = docstrings(sections[section] if section else Settings)[name]
        rows.append((f"`{key}`", defaults.get(key, ""), meaning, rule.allowed))
    return f"""# Config

warmpod reads `{config.DEFAULT_PATH}` if it exists. [configs/config.toml](../../configs/config.toml)
is a sample with every default. A dotted name refers to a TOML table: `store.min_free` is `min_free`
under `[store]`.

After a change, run `warmpod install`. It restarts the proxy, or names the wrong key and changes nothing.
If the proxy finds an invalid file when it starts, or nothing listens on a changed `containerd`,
it uses the last config that was installed. `warmpod status` reports that.

Write a size as `"200Gi"` or `"200 GB"`, and a duration as `"90s"`, `"30min"` or `"7d"`. A bare number is
bytes or seconds. A value that is probably a slip is refused, such as `min_free = 20` or
`expire_after = "6M"`. The file may be up to {config.MAX_BYTES >> 10} KiB, in UTF-8 or UTF-16.

{table(("Key", "Default", "Meaning", "Values"), rows)}"""


def spelling(action):
    choices = "|".join(action.choices or ())
    operand = action.metavar or choices or action.dest.upper()
    if not action.option_strings:
        return {"?": f"[{operand}]", "*": f"[{operand}…]"}.get(action.nargs, operand)
    return ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {operand}")


def command_section(command):
    shared = ("help", "config", "output")
    rows = [
        (f"`{spelling(action)}`", sentence(action.help))
        for action in command._actions
        if action.dest not in shared and action.help is not argparse.SUPPRESS
    ]
    example = command.epilog.removeprefix("example: ")
    return (
        f"### {command.prog}\n\n{sentence(command.description)}\n\n```sh\n{example}\n```\n\n"
        + table(("Argument", "Meaning"), rows)
    )


def command_sections(program):
    (commands,) = program.parser()._subparsers._group_actions
    return "\n\n".join(map(command_section, commands.choices.values()))


def commands_page():
    return f"""# Commands

Each command takes `--help`. One that takes `--json` also takes `-o json` and `-o wide`.
[Command output](../details/output.md) has the JSON fields and the exit statuses.

## On any machine with kubectl

These also take kubectl's `--context`, `--kubeconfig` and `--as`, after the command.
[kubectl](../details/kubectl.md) lists the rights that they need.

{command_sections(plugin_commands)}

## On a node

Run these as root, except `check`. Each takes `--config FILE`.

{command_sections(node_commands)}"""


def events_page():
    meanings = docstrings(events.Event)
    rows = [(f"`{event.value}`", meanings[event.name]) for event in events.Event]
    return f"""# Events

warmpod posts these on the pod, where `kubectl describe pod` shows them. The event of a cold start or a
failure has a [reason](reasons.md) in its message.

{table(("Event", "Meaning"), rows)}

The installer posts [two more](../details/installer.md#staying-installed) on the node."""


def reasons_page():
    meanings = docstrings(events.Reason)
    reasons = sorted(events.Reason, key=lambda reason: reason.value)
    rows = [(f"`{each.value}`", meanings[each.name], events.ADVICE[each]) for each in reasons]
    return f"""# Reasons

A reason says why a pod started cold, or why it was not captured. It is in the pod's
[event](events.md), and in its condition `{annotations.CONDITION}`.
[Find out why a pod was cold](../guides/cold-starts.md) goes through the common ones.

{table(("Reason", "Meaning", "The event's advice"), rows)}"""


def metrics_page():
    use = msgspec.convert(dict.fromkeys(DiskUse.__struct_fields__, 0) | {"snapshots": {}}, DiskUse)
    rows = []
    for metric in metrics.for_scrape(Totals(), True, "", use)._collector_to_names:
        if isinstance(metric, MetricWrapperBase):
            (family,) = metric.describe()
            name = family.name + ("_total" if family.type == "counter" else "")
            rows.append(
                (f"`{name}`", family.type, listed(metric._labelnames), family.documentation)
            )
    return f"""# Metrics

The proxy serves these, and the usual `process_` metrics. [Monitoring](../details/monitoring.md) says how to
scrape them.

The two metrics of workloads cover the {metrics.MAX_WORKLOADS} that started last on the node, and outlast a
reboot. Every other label takes its values from a fixed list. A count that is not since boot is since
the proxy started. Disk use is measured at most every 10 s.

{table(("Metric", "Type", "Labels", "Meaning"), rows)}"""


def socket_options(*tables):
    return listed(name for each in tables for level in each.values() for name in level.values())


def findings_page():
    grades = list(hazards.Grade)
    kinds = sorted(hazards.KINDS.items(), key=lambda item: grades.index(item[1].grade))
    rows = [(f"`{name}`", kind.grade.value, kind.meaning, kind.fix) for name, kind in kinds]
    return f"""# Findings

Before a capture, [the survey](../details/workloads.md#the-survey) looks for state that a restored pod
could not rely on. A pod can list a kind whose grade is `wrong` in `warmpod.io/accept`.

{table(("Kind", "Grade", "Meaning", "Fix"), rows)}

## State that is known to survive

- **Descriptors:** files and directories on the container's mounts, deleted files up to
  {format_size(known.LARGEST_DELETED_FILE)}, memfds, pipes, {", ".join(dict.fromkeys(known.DEVICES.values()))},
  {listed(name.strip("[]") for name in known.ANONYMOUS_FILES)}.
- **Sockets:** Unix, netlink, raw, {", ".join(known.IP_PROTOCOLS.values())}.
- **Mappings:** anonymous memory and regular files, with these flags in `/proc/PID/smaps`:
  {listed(sorted(known.MAPPING_FLAGS))}.
- **Threads:** credentials, limits, signals, timers and scheduling policy. warmpod itself restores the CPU
  affinity, the I/O priority, {listed(known.THREAD_FILES)}.
- **Socket options:** those that CRIU saves, and these, which warmpod sets again:
  {socket_options(known.REPAIRED_OPTIONS, known.UNCONNECTED_OPTIONS)}.

These socket options are `unknown-state`: {socket_options(known.LOST_OPTIONS)},
and `SO_ZEROCOPY` on a UDP socket or on a connection within the container."""


WRITERS = {
    "annotations.md": annotations_page,
    "commands.md": commands_page,
    "config.md": config_page,
    "events.md": events_page,
    "findings.md": findings_page,
    "metrics.md": metrics_page,
    "reasons.md": reasons_page,
}


def page(name):
    return f"{NOTICE}\n\n{WRITERS[name]()}\n"


if __name__ == "__main__":
    for name in WRITERS:
        (FOLDER / name).write_text(page(name))
