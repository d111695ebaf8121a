"""What a pod template's author should know before warmpod meets its pods."""

import re
from collections.abc import Iterator
from enum import Enum
from typing import Any

import msgspec

from warmpod.api import annotations, probes
from warmpod.api.annotations import PREFIX, Annotations, Mode
from warmpod.api.errors import SnapshotError, printable, quoted
from warmpod.api.events import Reason
from warmpod.cli.manifests import TEMPLATE_PATHS, Template, YamlPath
from warmpod.cri_proxy.planning import blockers, choice, environment, head_start, lineage
from warmpod.cri_proxy.planning.podspec import PodSpec

_ANNOTATIONS = ("metadata", "annotations")
_CHECK_A_POD = "Check one of its pods: kubectl get pod NAME -o yaml | warmpod check"
_SETS = ("StatefulSet", "LeaderWorkerSet", "JobSet")
_NO_GPU_METRICS = re.compile("--allow-(gpu-)?metrics[= ](false|0|off)", re.IGNORECASE)


class RemarkGrade(Enum):
    BLOCKER = "blocker"
    CAVEAT = "caveat"
    DELAY = "delay"


class Remark(msgspec.Struct, frozen=True, order=True):
    line: int
    message: str
    grade: RemarkGrade


class Review(msgspec.Struct, frozen=True):
    file: str
    line: int
    kind: str
    name: str
    # auto, restore, capture, resume or off. None if nothing in the workload mentions warmpod.
    mode: Mode | None
    containers: list[str]
    remarks: list[Remark]


_Found = Iterator[tuple[RemarkGrade, YamlPath, str]]


def of(file: str, template: Template) -> Review:
    """A template without the annotation is reviewed as if it had it."""
    written: dict[str, Any] = template.pod.get("metadata", {}).get("annotations", {})
    texts = {key: str(value) for key, value in written.items()}
    pod = PodSpec({"metadata": {"annotations": texts}, "spec": template.pod["spec"]})
    request, problems = annotations.read(texts)
    ours = {key[len(PREFIX) :].lower(): key for key in texts if key.lower().startswith(PREFIX)}
    found: list[tuple[RemarkGrade, YamlPath, str]] = [
        (
            RemarkGrade.BLOCKER,
            (*_ANNOTATIONS, key),
            f"Kubernetes takes only text for {key}. Quote it.",
        )
        for key in ours.values()
        if not isinstance(written[key], str)
    ]
    found += [
        (RemarkGrade.BLOCKER, (*_ANNOTATIONS, ours.get(name, "")), f"{what}.")
        for name, what in problems.items()
    ]
    mode, names = request.mode if request else Mode.OFF if ours else None, []
    if mode is not Mode.OFF:
        request = request or Annotations(Mode.AUTO)
        found += _blockers(pod, request, ours)
        names = [] if problems.get("containers") else _chosen(pod, request)
        found += _of_workload(template, pod, request, ours)
        for name in names:
            if request.resume:
                found += _of_resume(template, pod, name, ours)
            if request.mode is not Mode.RESUME:
                found += (*_caveats(pod, name, request), *_delays(pod, name))
    remarks = {Remark(template.line(*path), _sentence(text), grade) for grade, path, text in found}
    for key, line in template.outer_annotations.items():
        if key.lower().startswith(PREFIX) and key not in texts:
            text = f"{key} has no effect on the {template.kind}. Move it to the pod template."
            remarks.add(Remark(line, _sentence(text), RemarkGrade.BLOCKER))
            mode = mode or Mode.AUTO
    return Review(file, template.line(), template.kind, template.name, mode, names, sorted(remarks))


def of_unread(file: str, line: int, kind: str, name: str) -> Review:
    text = f"this {kind} has warmpod's annotations and no pod template, so it was not checked."
    remark = Remark(line, _sentence(f"{text} {_CHECK_A_POD}"), RemarkGrade.BLOCKER)
    return Review(file, line, kind, name, Mode.AUTO, [], [remark])


def _sentence(text: str) -> str:
    is_word = text.split()[0].isalpha() and text.split()[0].islower()
    return printable(text[0].upper() + text[1:] if is_word else text, 1000)


def _chosen(pod: PodSpec, request: Annotations) -> list[str]:
    try:
        return pod.chosen(request)
    except SnapshotError:
        return []


def _blockers(pod: PodSpec, request: Annotations, keys: dict[str, str]) -> _Found:
    for blocker in blockers.of_pod(pod, request):
        path: YamlPath = ("spec", *blocker.path)
        if blocker.reason is Reason.BAD_ANNOTATION:
            path = (*_ANNOTATIONS, keys["containers"])
        if blocker.reason is not Reason.NO_READY_SIGNAL or request.mode in (
            Mode.AUTO,
            Mode.CAPTURE,
        ):
            yield RemarkGrade.BLOCKER, path, f"{blocker.what}. {blocker.fix}".strip()


def _of_workload(
    template: Template, pod: PodSpec, request: Annotations, keys: dict[str, str]
) -> _Found:
    if request.mode is Mode.CAPTURE and template.kind != "Pod":
        text = choice.LEFT_ON_CAPTURE.format(f"{template.kind}/{template.name}")
        yield RemarkGrade.CAVEAT, (*_ANNOTATIONS, keys["snapshot"]), f"{text} Set it to auto."
    if template.kind not in TEMPLATE_PATHS:
        text = f"an operator makes the pods of a {template.kind}, and may add a command or probes."
        yield RemarkGrade.CAVEAT, (), f"{text} {_CHECK_A_POD}"
    if template.kind in _SETS and request.mode is not Mode.RESUME:
        yield RemarkGrade.CAVEAT, (), "each member has its own snapshot, and so starts cold once."
    if pod.spec.get("hostIPC"):
        text = (
            "with hostIPC, the pod starts cold if it keeps a System V object or a named file in the"
            " node's /dev/shm. Remove hostIPC, and mount an emptyDir at /dev/shm."
        )
        yield RemarkGrade.CAVEAT, ("spec", "hostIPC"), text


def _of_resume(template: Template, pod: PodSpec, name: str, keys: dict[str, str]) -> _Found:
    # An operator's pods may belong to a StatefulSet or a Job, as those of a Notebook do.
    kind = template.kind if template.kind in TEMPLATE_PATHS else ""
    controller = {"Pod": "", "PodTemplate": "", "CronJob": "Job"}.get(kind, kind)
    if problem := lineage.obstacle(pod, name, controller):
        yield RemarkGrade.BLOCKER, (*_ANNOTATIONS, keys["resume"]), f"{problem}."
    if controller == "Job" and template.is_unindexed_parallel:
        text = f"{lineage.PARALLEL_JOB}. Set completionMode: Indexed."
        yield RemarkGrade.BLOCKER, (*_ANNOTATIONS, keys["resume"]), text
    if "terminationGracePeriodSeconds" not in pod.spec:
        text = "the default grace period of 30 s is enough to save about 2 GiB."
        fix = "For more, set terminationGracePeriodSeconds."
        yield RemarkGrade.CAVEAT, (*_ANNOTATIONS, keys["resume"]), f"{text} {fix}"


def _caveats(pod: PodSpec, name: str, request: Annotations) -> _Found:
    own, here = pod.container(name), ("spec", "containers", pod.names.index(name))
    if source := pod.ready_signal(name, request).source:
        text = f"container {name} is captured when {source} answers."
        yield RemarkGrade.CAVEAT, here, f"{text} If it loads after that, add a readiness probe."
    if pod.post_start(name):
        text = (
            "a restored pod does not run this hook again. If the hook uses the pod's name, or acts"
            " outside the container, the pod starts cold."
        )
        yield RemarkGrade.CAVEAT, (*here, "lifecycle", "postStart"), text
    words = " ".join((*own.get("command", ()), *own.get("args", ())))
    if "tritonserver" in words and not _NO_GPU_METRICS.search(words):
        text = "Triton's GPU metrics stop a capture on a GPU. Add --allow-gpu-metrics=false."
        yield RemarkGrade.CAVEAT, (*here, "args"), text
    if "tritonserver" in words and "random-state" not in request.accept:
        text = f"Triton runs without the agent, so it needs random-state in {PREFIX}accept."
        yield RemarkGrade.CAVEAT, (*here, "args"), text
    declared = own.get("env", [])
    variables = environment.own_variables(declared, request.ignore_env)
    for index, entry in enumerate(declared):
        if entry["name"] in variables and request.after_restore is None:
            text = (
                f"if the program keeps {quoted(entry['name'])} while it starts, other pods start"
                f" cold. If it only logs it or listens on it, list it in {PREFIX}ignore-env."
            )
            yield RemarkGrade.CAVEAT, (*here, "env", index), text
    for index, mount in enumerate(own.get("volumeMounts", [])):
        if "subPathExpr" in mount:
            text = "it starts cold if start-up makes a file in a directory that each pod gets anew."
            yield RemarkGrade.CAVEAT, (*here, "volumeMounts", index, "subPathExpr"), text


def _delays(pod: PodSpec, name: str) -> _Found:
    here, schedules = ("spec", "containers", pod.names.index(name)), pod.schedules(name)
    for field, text in probes.period_costs(schedules).items():
        written = pod.container(name)[field]
        seconds = (written.get("periodSeconds") or 10) * (written.get("failureThreshold") or 3)
        fix = f"Set it to 1, and failureThreshold to {seconds}."
        if field == "startupProbe":
            fix += " The chart does so on a cluster that has MutatingAdmissionPolicy."
        yield RemarkGrade.DELAY, (*here, field, "periodSeconds"), f"{text} {fix}"
    skipped, why = head_start.wanted(schedules, probes.ready_delay(schedules))
    for schedule in (s for s in schedules if s.delay and s.holds_readiness):
        text = f"{schedule.field}.initialDelaySeconds is {schedule.delay}."
        text += " Only cold pods wait for it." if skipped else f" Every pod waits, because {why}."
        yield RemarkGrade.DELAY, (*here, schedule.field, "initialDelaySeconds"), text
    if hook := pod.container(name).get("lifecycle", {}).get("postStart", {}).get("sleep"):
        text = f"every pod sleeps for {hook.get('seconds', 0)} s in its postStart hook."
        yield RemarkGrade.DELAY, (*here, "lifecycle", "postStart"), text
    for other in pod.others(name):
        group = "containers" if other["name"] in pod.names else "initContainers"
        there = ("spec", group, pod.spec[group].index(other))
        for schedule in pod.schedules(other["name"]):
            if schedule.holds_readiness and schedule.delay:
                text = (
                    f"{schedule.field}.initialDelaySeconds is {schedule.delay} in container"
                    f" {other['name']}. Unless that is restored too, every pod waits for it."
                )
                yield RemarkGrade.DELAY, (*there, schedule.field, "initialDelaySeconds"), text
