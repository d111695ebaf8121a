"""warmpod check: what in a manifest would keep its pods from restoring quickly."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import msgspec

from warmpod.api.annotations import PREFIX, Mode
from warmpod.api.errors import WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.cli import manifests, output, pod_schema, review
from warmpod.cli.commands import Commands
from warmpod.cli.review import RemarkGrade, Review

_BLOCKED, _UNREADABLE = 1, 2


def register(commands: Commands) -> None:
    summary = "list what in manifests would keep pods from restoring; needs no cluster"
    command = commands.add("check", show, summary, "deployment.yaml")
    about = "YAML or JSON; - or nothing for standard input"
    command.add_argument("files", metavar="FILE", nargs="*", default=["-"], help=about)
    command.set_defaults(load=lambda _: Settings())


def show(_: Settings, arguments: argparse.Namespace) -> None:
    report([partial(in_file, file) for file in arguments.files], arguments.json)


def report(sources: list[Callable[[], list[Review]]], as_json: bool) -> None:
    reviews, status = [], 0
    for source in sources:
        try:
            reviews += source()
        except WarmpodError as error:
            print(f"warmpod: {error}", file=sys.stderr)
            status = _UNREADABLE
    # A chart's other workloads are none of warmpod's business, once one of them is annotated.
    if any(found.mode for found in reviews):
        reviews = [r if r.mode else msgspec.structs.replace(r, remarks=[]) for r in reviews]
        is_trial = False
    else:
        is_trial = True
    if as_json:
        output.json(reviews)
    else:
        for found in reviews:
            _print(found, is_trial)
    if not reviews and not status:
        print(
            "warmpod: The input has no pod template, so nothing was checked. If an operator makes"
            " the pods, check one of those: kubectl get pod NAME -o yaml | warmpod check",
            file=sys.stderr,
        )
        status = _UNREADABLE
    sys.stdout.flush()
    is_blocked = any(remark.grade is RemarkGrade.BLOCKER for r in reviews for remark in r.remarks)
    if status or is_blocked:
        sys.exit(status or _BLOCKED)


def in_file(file: str) -> list[Review]:
    shown = "<stdin>" if file == "-" else printable(file)
    if file == "-" and sys.stdin.isatty():
        raise WarmpodError("No manifest was given", "Name a file, or pipe `helm template` in.")
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as source:
            data = source.read(manifests.MAX_BYTES + 1)
    except OSError as error:
        raise WarmpodError(f"{shown}: {error.strerror}", "Give a YAML or JSON file.") from None
    return in_text(data, shown)


def in_text(data: bytes, shown: str) -> list[Review]:
    templates, unread = manifests.read(data, shown)
    for template in templates:
        if problem := pod_schema.problem(template.pod):
            detail = f"{shown}:{template.line(*problem[0])}: {problem[1]}"
            raise WarmpodError(detail, manifests.REFUSED)
    reviews = ((template, review.of(shown, template)) for template in templates)
    wanted = [found for template, found in reviews if found.mode or not _is_helm_hook(template)]
    return [*wanted, *(review.of_unread(shown, *about) for about in unread)]


def _is_helm_hook(template: manifests.Template) -> bool:
    own = template.pod.get("metadata", {}).get("annotations", {})
    return "helm.sh/hook" in (*template.outer_annotations, *own)


def _print(found: Review, is_trial: bool) -> None:
    subject = f"{found.file}:{found.line}: {printable(f'{found.kind}/{found.name}')}"
    if found.mode is Mode.OFF or not (found.mode or is_trial):
        print(f"{subject}: does not use warmpod.")
        return
    count = sum(remark.grade is RemarkGrade.BLOCKER for remark in found.remarks)
    names = printable(" and ".join(found.containers))
    verdict = f"{count} blocker{'s' * (count > 1)}" if count else f"nothing blocks {names}"
    if not count and found.kind not in manifests.TEMPLATE_PATHS:
        verdict = f"nothing in its template blocks {names}"
    missing = "" if found.mode else f" Add {PREFIX}snapshot: auto to its pod template."
    print(f"{subject}: {verdict}.{missing}")
    for remark in found.remarks:
        print(f"  {found.file}:{remark.line}: {remark.grade.value}: {remark.message}")
