"""What restored pods would keep of the source pod's name, address and random numbers."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from warmpod.api.errors import first_few, printable, quoted
from warmpod.lifecycle.plan import CapturePlan
from warmpod.linux import atomicfile, processes, procfs, syscalls, trees
from warmpod.shim.capturing import randomness
from warmpod.shim.survey import known
from warmpod.shim.workload import agents
from warmpod.snapshot.hazards import OWN_NAME, finding
from warmpod.snapshot.manifest import Finding

# For each process whose agent answered: the variables that it took, and where in its code.
Reached = Mapping[int, Mapping[str, str]]

# They wait, or pass signals and output on.
_IDLE = {
    *("sh", "ash", "bash", "dash", "busybox", "sleep", "pause", "tail", "cat", "tee", "timeout"),
    *("tini", "tini-static", "docker-init", "dumb-init", "catatonit", "su", "runuser", "sudo"),
    *("runsv", "runsvdir", "s6-svscan", "s6-supervise"),
    *("zsh", "coreutils", "flock", "make", "uv", "uvx", "pixi", "micromamba"),
}
_LOOP = re.compile(r"\bdo\b.*?\bdone\b", re.DOTALL)
_MAX_SCRIPT = 256 << 10
# A socket moves to the new address.
_LISTENING_OPTION = r"(?:--host|--bind|--listen|-b)[\0= ]?"
_MAX_LISTED = 8


def findings(
    plan: CapturePlan, init: int, reached: Reached, spent: Collection[int]
) -> tuple[Finding, ...]:
    """The container may be running. `reached` and `spent` come from the agents' rehearsal."""
    commands = {pid: found for pid in processes.tree(init) if (found := _command(pid))}
    unreached = {pid: text for pid, text in commands.items() if pid not in reached or pid in spent}
    return (
        *_taken(plan, commands, reached),
        *_generated(reached),
        *_without_agent(plan, unreached),
        *_pools(unreached),
    )


def busy(init: int, reached: Reached) -> list[int]:
    """The processes without an agent, other than those that only wait."""
    return [pid for pid in processes.tree(init) if pid not in reached and not _is_idle(pid)]


def kept_env(plan: CapturePlan, reached: Reached) -> dict[str, str]:
    """The variables that a restored pod must have with the same value."""
    taken = (name for reads in reached.values() for name in reads)
    may_recur = {*plan.capture.recurring_env, *plan.capture.service_env}
    return {name: plan.container.identity[name] for name in taken if name in may_recur}


def _command(pid: int) -> str:
    with suppress(*procfs.GONE):
        return atomicfile.read_text(f"/proc/{pid}/cmdline")
    return ""


def _taken(plan: CapturePlan, commands: dict[int, str], reached: Reached) -> Iterator[Finding]:
    causes = [
        f"{procfs.named(pid)} read {printable(name, 60)} at {printable(place, 100)}"
        for pid, reads in reached.items()
        for name, place in reads.items()
        if name not in (agents.TOKEN, *plan.capture.recurring_env, *plan.capture.service_env)
    ]
    watched = plan.capture.downward_env + plan.capture.recurring_env
    ignored = [value for name, value in plan.container.identity.items() if name not in watched]
    sources = dict.fromkeys(plan.container.addresses, "the pod's address")
    for name, value in agents.telling_values(plan).items():
        sources[value] = f"the value of {printable(name, 60)}"
    for value, source in sources.items():
        text = rf"{re.escape(value)}(?![a-zA-Z0-9])"
        # The value may have come by way of a variable in warmpod.io/ignore-env.
        if re.search(text, " ".join(ignored)):
            continue
        causes += [
            f"{procfs.named(pid)} got {source} on its command line"
            for pid, command in commands.items()
            if re.search(text, re.sub(_LISTENING_OPTION + text, "", command))
        ]
    if "HOSTNAME" in plan.capture.downward_env:
        # nginx keeps the words of its config in memory, and asks for the hostname once.
        servers = (pid for pid in commands if procfs.program(pid) == "nginx")
        if user := next((pid for pid in servers if randomness.holds(pid, b"$hostname")), None):
            causes.append(f"{procfs.named(user)} took $hostname from its config")
    if causes:
        yield finding(OWN_NAME, f"During start-up, {first_few(causes, 3)}.")


def _generated(reached: Reached) -> Iterator[Finding]:
    for pid in (pid for pid, reads in reached.items() if agents.TOKEN in reads):
        yield finding("generated-token", f"In {procfs.named(pid)}, Jupyter made its own token.")


def _pools(unreached: dict[int, str]) -> Iterator[Finding]:
    if pid := next(filter(randomness.has_node_pool, unreached), None):
        yield finding(
            "random-pool",
            f"In {procfs.named(pid)}, crypto.randomUUID() could repeat in every restored pod.",
        )


def _without_agent(plan: CapturePlan, unreached: dict[int, str]) -> Iterator[Finding]:
    variables = sorted(plan.capture.downward_env + plan.capture.recurring_env)
    for pid in filter(_is_idle, unreached):
        loops = " ".join(_LOOP.findall(_script(pid, unreached[pid])))
        if used := [name for name in variables if re.search(rf"\$\{{?{re.escape(name)}\b", loops)]:
            listed = first_few([printable(name) for name in used], _MAX_LISTED)
            yield finding("stale-environment", f"A loop of {procfs.named(pid)} uses {listed}.")
    if unknown := [
        pid for pid in unreached if procfs.program(pid) not in (*_IDLE, *known.PROGRAMS, "")
    ]:
        kept = "the same random generators in all restored pods, and the source pod's variables"
        yield finding(
            "random-state", f"Without warmpod's agent, {_names(unknown)} would have {kept}."
        )


def _script(pid: int, command: str) -> str:
    """A shell's command line, and the file that it names."""
    words = [word for word in command.split("\0")[1:] if not word.startswith("-")]
    with suppress(*procfs.GONE, IndexError), syscalls.closing(processes.root(pid)) as root:
        path = os.path.join(os.readlink(f"/proc/{pid}/cwd"), words[0])
        return f"{command} {os.fsdecode(trees.small_file(root, path, _MAX_SCRIPT))}"
    return command


def _is_idle(pid: int) -> bool:
    return procfs.program(pid) in (*_IDLE, "")


def _names(pids: list[int]) -> str:
    names = {quoted(found["Name"]) for found in map(procfs.status, pids) if found}
    return first_few(sorted(names), _MAX_LISTED)
